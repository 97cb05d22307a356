"""Padding, where a concatenation for each axis will not do."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.memory import order_of
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.operators.base import Gradients, Operator, Traced, like, sum_to_shape
from fastnorm.operators.options import PadOptions


def _infer(options: PadOptions, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    return placeholder(
        [length + sum(pair) for length, pair in zip(x.shape, options.widths, strict=True)], x.dtype
    )


def _inside(options: PadOptions, x: Array) -> tuple[slice, ...]:
    return tuple([slice(before, before + length) for length, (before, _) in zip(x.shape, options.widths)])


def _job(options: PadOptions, queue: Queue, x: Array, fill: Array, out: Array) -> None:
    for axis, (before, after) in enumerate(options.widths):
        # No Job may be empty, so each margin reaches one element into x's place.
        for width, margin in ((before, slice(before + 1)), (after, slice(before + x.shape[axis] - 1, None))):
            if width != 0:
                copy(queue, out[(*[slice(None)] * axis, margin)], fill)
    copy(queue, out[_inside(options, x)], x)


# The margins get the scalar `fill`. This is for free lengths, on which a concatenation would take a guard.
PAD = Operator[PadOptions](
    "pad",
    lambda options, x, fill: np.pad(x, options.widths, constant_values=fill),
    _infer,
    job=_job,
    inputs=("x", "fill"),
    moves=True,
    strided=True,
)


def has_edges(length: int, widths: Sequence[int], mode: str) -> bool:
    """Returns whether the margins are views of the array, which are faster to copy than to gather."""
    return bool(length) and (mode == "edge" or all(width <= length - (mode == "reflect") for width in widths))


def keeps_order(x: np.ndarray, mode: str) -> bool:
    """Returns whether concatenating the margins would keep the array's order in memory, as PAD_AT_ONCE does.

    A trace concatenates, and the bits of a later sum depend on the order. Broadcast parts upset it.
    """
    is_broadcast = any(length > 1 and not stride for length, stride in zip(x.shape, x.strides))
    return not is_broadcast and (mode not in ("constant", "edge") or order_of(x) == tuple(range(x.ndim)))


def _edge_slices(length: int, widths: Sequence[int], mode: str) -> tuple[slice, slice]:
    (before, after), skipped = widths, int(mode == "reflect")
    if mode == "edge":
        return slice(1), slice(-1, None)
    if mode == "wrap":
        return slice(length - before, None), slice(after)
    return slice(skipped, skipped + before), slice(length - skipped - after, length - skipped)


def _edge(x: Traced, axis: int, part: slice, mode: str) -> Traced:
    whole = (slice(None),) * axis
    edge = x[(*whole, part)]
    return edge if mode in ("edge", "wrap") else edge[(*whole, slice(None, None, -1))]


def edges(x: Traced, axis: int, widths: Sequence[int], mode: str) -> list[Traced]:
    """Returns the margins before and after, as views. `has_edges` must hold."""
    found = [_edge(x, axis, part, mode) for part in _edge_slices(x.shape[axis], widths, mode)]
    if mode != "edge":
        return found
    shapes = [(*x.shape[:axis], width, *x.shape[axis + 1 :]) for width in widths]
    return [np.broadcast_to(edge, shape) for edge, shape in zip(found, shapes)]


def _margins(padded: np.ndarray, inside: tuple[slice, ...], axis: int) -> list[np.ndarray]:
    """Returns what lies before the array along an axis, what lies after it, and what lies between those.

    They include the margins of the earlier axes, but not of the later ones.
    """
    parts = slice(inside[axis].start), slice(inside[axis].stop, None), inside[axis]
    return [padded[(*[slice(None)] * axis, part, *inside[axis + 1 :])] for part in parts]


def _pad_at_once(options: PadOptions, x: np.ndarray, fill: np.ndarray) -> np.ndarray:
    shape = tuple([before + length + after for length, (before, after) in zip(x.shape, options.widths)])
    out, inside = NOW.empty(shape, x.dtype, order_of(x)), _inside(options, x)
    copy(NOW, out[inside], x)
    for axis, widths in enumerate(options.widths):
        if any(widths):
            *margins, between = _margins(out, inside, axis)
            sources = [fill] * 2 if options.mode == "constant" else edges(between, axis, widths, options.mode)
            for margin, source in zip(margins, sources):
                copy(NOW, margin, source, are_apart=True)
    return out


def _padding_gradient(
    options: PadOptions, grad: np.ndarray, _: object, x: np.ndarray, __: object
) -> Gradients:
    inside, mode = _inside(options, x), options.mode
    if mode == "constant":
        return grad[inside], None
    grad = copied(NOW, grad, COMPUTE_TYPES[grad.dtype], order_of(grad))
    for axis, widths in reversed(list(enumerate(options.widths))):
        *margins, between = _margins(grad, inside, axis)
        for margin, part in zip(margins, _edge_slices(x.shape[axis], widths, mode)):
            edge = _edge(between, axis, part, mode)
            edge += sum_to_shape(margin, edge.shape) if margin.size else 0
    return grad[inside], None


# This is np.pad for a large Tensor, which copies it once for all axes.
PAD_AT_ONCE = Operator[PadOptions](
    "pad",
    _pad_at_once,
    _infer,
    _padding_gradient,
    inputs=("x", "fill"),
)


def _order_as_pad(_: None, padded: np.ndarray, original: np.ndarray) -> np.ndarray:
    return padded.copy("F" if original.flags.fnc else "C")


# This copies into the memory order of np.pad's result, on which the bits of a later sum depend.
ORDER_AS_PAD = Operator[None](
    "copy",
    _order_as_pad,
    lambda _, padded, original: like(padded),
    lower=lambda _, result, padded, original: padded,
    inputs=("padded", "original"),
)
