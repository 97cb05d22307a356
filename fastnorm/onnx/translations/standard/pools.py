"""Pooling. A window can be pooled a few axes at a time, which gives the same as all at once."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.launch.pool.pooling import PoolAxis, pool_axis, unpooled
from fastnorm.onnx.translations.standard.arithmetic import mean
from fastnorm.onnx.translations.standard.resampling import float_indices
from fastnorm.onnx.translations.standard.scatters import scattered
from fastnorm.onnx.translations.standard.windows import (
    AUTO_PADS,
    Numbers,
    as_image,
    like_input,
    paddings_of,
    per_axis,
)
from fastnorm.onnx.translations.table import Context, listed, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Operator
from fastnorm.operators.options import BytePoolOptions, PoolOptions
from fastnorm.operators.pools import AVG_POOLS, MAX_POOLS
from fastnorm.operators.quantized import BYTE_MAX_POOL, pools_as_bytes

_WINDOW = "auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides"
# Where the kernels do not serve, each place of a window along an axis is an operand of its own.
_MOST_TAPS = 1024


class _Axis(NamedTuple):
    number: int
    sweep: PoolAxis  # whose size is the span of a window
    dilation: int
    rounds_up: bool

    def taps(self, x: Any, fill: Any) -> list[Any]:
        """For each place in a window, its values in all windows."""
        _, span, stride, before, after, outputs = self.sweep
        require(
            span <= _MOST_TAPS * self.dilation,
            f"a window of over {_MOST_TAPS} values a side is not supported",
        )
        reach = (outputs - 1) * stride + 1
        widths = [(0, 0)] * x.ndim
        # Enough for any length, so that one plan takes them all.
        widths[self.number] = before, after + (stride - 1) * self.rounds_up
        if any(widths[self.number]):
            x = np.pad(x, widths, constant_values=fill)
        whole = [slice(None)] * self.number
        return [x[(*whole, slice(at, at + reach, stride))] for at in range(0, span, self.dilation)]

    def sums(self, x: Any) -> Any:
        return reduce(np.add, self.taps(x, 0))


def _axes(
    x: Any,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> list[_Axis]:
    """The spatial axes of `as_image(x)`."""
    lengths, steps = as_image(x).shape[2:], per_axis(x, "strides", strides, 1)
    sizes = per_axis(x, "kernel_shape", kernel_shape, 1)
    gaps = [gap if size > 1 else 1 for size, gap in zip(sizes, per_axis(x, "dilations", dilations, 1))]
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps)]
    paddings = paddings_of(x, spans, steps, auto_pad, pads)
    require(
        all(one < span for padding, span in zip(paddings, spans) for one in padding),
        f"pads {pads} must be less than kernel_shape",
    )
    rounds_up = bool(ceil_mode) and not auto_pad.startswith("SAME")
    # ONNX's shape inference and ONNX Runtime round towards zero: up, for a window longer than its axis.
    ups = [rounds_up or length + sum(pair) < span for length, pair, span in zip(lengths, paddings, spans)]
    sweeps = list(map(pool_axis, lengths, spans, steps, *zip(*paddings), ups))
    require(
        all(one.outputs >= 0 < one.length for one in sweeps),
        f"kernel_shape {kernel_shape} does not fit shape {x.shape}",
    )
    return [_Axis(number, *one) for number, one in enumerate(zip(sweeps, gaps, ups), 2)]


def _nothing(context: Context, x: Any, axes: Sequence[_Axis]) -> Any:
    """The result if it is empty, or else None."""
    shape = *x.shape[:2], *(axis.sweep.outputs for axis in axes)
    return None if all(shape) else like_input(context.full(shape, np.zeros((), x.dtype)), x)


def _is_dilated(axes: Sequence[_Axis]) -> bool:
    return any(axis.dilation > 1 for axis in axes)


def _by_kernel(
    operators: dict[int, Operator[PoolOptions]],
    x: Any,
    sweeps: Sequence[PoolAxis],
    count_include_pad: bool | None = None,
) -> Any:
    if x.ndim <= 5:
        return apply(operators[x.ndim - 2], x, options=PoolOptions(tuple(sweeps), False, count_include_pad))
    batch, channels, depth, *plane = x.shape
    planes = _by_kernel(operators, x.reshape(batch, channels * depth, *plane), sweeps[1:], count_include_pad)
    rows = planes.reshape(batch, channels, depth, pixels := math.prod(planes.shape[2:]))
    pooled = _by_kernel(operators, rows, (sweeps[0], unpooled(pixels)), count_include_pad)
    return pooled.reshape(*pooled.shape[:3], *planes.shape[2:])


def _maxima_and_places(context: Context, x: Any, axes: Sequence[_Axis], by_columns: bool) -> tuple[Any, Any]:
    """A place is a flat index into x. Of equal maxima, the first in C order counts."""
    plane, pixels = x.shape[2:], math.prod(x.shape[2:])
    starts = context.arange(x.shape[0] * x.shape[1]) * context.number(pixels)
    # As floats, the places are chosen in the same pass as the maxima.
    places = float_indices(context, pixels).reshape(1, 1, *plane)
    nowhere = context.number(pixels - 1).astype(places.dtype)
    for axis in axes:
        taps = axis.taps(x, -np.inf)
        x = reduce(np.maximum, taps)
        found = zip(taps, axis.taps(places, nowhere))
        places = reduce(np.minimum, (np.where((one == x) | np.isnan(one), at, nowhere) for one, at in found))
    places = places.astype(np.int64)
    if by_columns:
        places = context.arange(pixels).reshape(plane[::-1]).transpose().ravel()[places]
    return x, places + starts.reshape(*x.shape[:2], *[1] * len(plane))


@translates("MaxPool", attributes=_WINDOW, auto_pad=AUTO_PADS, storage_order=(0, 1))
def _max_pool(context: Context, x: Any, *, storage_order: int = 0, **window: Any) -> Any:
    axes, image = _axes(x, **window), as_image(x if is_float(x.dtype) else x.astype(np.float32))
    if (nothing := _nothing(context, x, axes)) is not None:
        return nothing, nothing.astype(np.int64)
    if context.outputs > 1:
        return tuple(
            like_input(one, x) for one in _maxima_and_places(context, image, axes, bool(storage_order))
        )
    if not _is_dilated(axes):
        sweeps = tuple(axis.sweep for axis in axes)
        if pools_as_bytes(x, sweeps):
            return apply(BYTE_MAX_POOL, x, options=BytePoolOptions(sweeps))
        return like_input(_by_kernel(MAX_POOLS, image, sweeps), x)
    for axis in axes:
        image = reduce(np.maximum, axis.taps(image, -np.inf))
    return like_input(image, x)


def _counts(context: Context, axis: _Axis, dtype: np.dtype, include_pad: bool) -> Any:
    """How many values each window along the axis averages."""
    sweep = axis.sweep
    if include_pad:
        sweep = sweep._replace(length=sweep.length + sweep.padding + sweep.padding_after, padding=0)
    return axis._replace(number=0, sweep=sweep).sums(context.full([sweep.length], np.ones((), dtype)))


def _padded_to_window(sweep: PoolAxis) -> PoolAxis:
    """Before opset 19, ONNX Runtime divides by the size of a window that is longer than its padded axis."""
    missing = sweep.size - sweep.length - sweep.padding
    return sweep._replace(padding_after=max(sweep.padding_after, missing))


@translates("AveragePool", attributes=_WINDOW, auto_pad=AUTO_PADS)
def _average_pool(context: Context, x: Any, *, count_include_pad: int = 0, **window: Any) -> Any:
    axes, image, include_pad = _axes(x, **window), as_image(x), bool(count_include_pad)
    if (nothing := _nothing(context, x, axes)) is not None:
        return nothing
    if not _is_dilated(axes):
        sweeps = [axis.sweep for axis in axes]
        if include_pad and context.opset < 19 and not window.get("ceil_mode"):
            sweeps = list(map(_padded_to_window, sweeps))
        return like_input(_by_kernel(AVG_POOLS, image, sweeps, count_include_pad=include_pad), x)
    for axis in axes:
        counts = np.maximum(_counts(context, axis, x.dtype, include_pad), 1)
        image = axis.sums(image) / counts.reshape(-1, *[1] * (image.ndim - 1 - axis.number))
    return like_input(image, x)


def _is_positive(p: int) -> bool:
    return p > 0


@translates("LpPool", attributes=_WINDOW, auto_pad=AUTO_PADS, p=_is_positive)
def _lp_pool(context: Context, x: Any, *, p: int = 2, **window: Any) -> Any:
    axes, powers = _axes(x, **window), abs(as_image(x)) ** p
    if (nothing := _nothing(context, x, axes)) is not None:
        return nothing
    for axis in axes:
        powers = axis.sums(powers)
    return like_input(powers ** (1 / p), x)


@translates("MaxUnpool")
def _max_unpool(
    context: Context,
    x: Any,
    places: Any,
    output_shape: Any = None,
    *,
    kernel_shape: Numbers,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Any:
    require(places.shape == x.shape, f"the indices must have shape {x.shape}, not {places.shape}")
    sizes, steps = per_axis(x, "kernel_shape", kernel_shape, 1), per_axis(x, "strides", strides, 1)
    axes = zip(as_image(x).shape[2:], sizes, steps, paddings_of(x, sizes, steps, "NOTSET", pads))
    plane = [(length - 1) * step + size - sum(padding) for length, size, step, padding in axes]
    shape = listed(output_shape) or [*x.shape[:2], *plane[2 - x.ndim :]]
    require(all(length >= 0 for length in shape), f"the output cannot have shape {shape}")
    zeros, column = context.full([1, math.prod(shape), 1], np.zeros((), x.dtype)), (1, x.size, 1)
    return scattered(context, zeros, places.reshape(column), x.reshape(column), wraps=False).reshape(shape)


def _spatial(x: Any) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


translates("GlobalAveragePool")(lambda _, x: mean(x, _spatial(x), True))
translates("GlobalMaxPool")(lambda _, x: x.max(_spatial(x), keepdims=True))
translates("GlobalLpPool", p=_is_positive)(
    lambda _, x, *, p=2: (abs(x) ** p).sum(_spatial(x), keepdims=True) ** (1 / p)
)
