"""Operators that move values without changing them."""

import math
from collections.abc import Container, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fastnorm._native.runtime._pool import empty
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.lengths import is_free, lengths_in, same
from fastnorm.arrays.memory import memory_order
from fastnorm.arrays.region import broadcast_shapes, broadcast_to, outline, placeholder
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise import large_arrays
from fastnorm.launch.elementwise.copies import copy, is_plain
from fastnorm.launch.indexing import gathers
from fastnorm.operators.base import Gradients, Hlo, Layout, Operator, Options, Typed, builder, like
from fastnorm.operators.options import (
    AxisOptions,
    CastOptions,
    GatherOptions,
    Key,
    KeyOptions,
    ShapeOptions,
    TransposeOptions,
)


def _stand_in(x: np.ndarray, options: object) -> Array:
    """NumPy's own placeholder makes NumPy's own checks, but takes no free length."""
    return outline(x) if lengths_in(options) else like(x)


def _view(operator: Operator[Options]) -> Operator[Options]:
    return replace(operator, on_lengths=operator.run, is_view=True, moves=True)


RESHAPE = _view(
    Operator[ShapeOptions](
        "reshape",
        lambda options, x: large_arrays.reshape(x, options.shape),
        lambda options, x: like(_stand_in(x, options.shape).reshape(options.shape)),
        lambda _, grad, result, x: (large_arrays.reshape(grad, x.shape),),
        lambda _, result, x: x if x.shape == result.shape else builder(x).emit("reshape", result, x),
        job=lambda _, queue, x, out: copy(queue, out.reshape(x.shape), x),
        layout=Layout.C_ORDER,
    )
)

TRANSPOSE = _view(
    Operator[TransposeOptions](
        "transpose",
        lambda options, x: x.transpose(options.axes),
        lambda options, x: like(x.transpose(options.axes)),
        lambda options, grad, result, x: (grad.transpose(np.argsort(options.axes)),),
        lambda options, result, x: builder(x).emit("transpose", result, x, permutation=options.axes),
    )
)


def _lower_broadcast(options: ShapeOptions, result: np.ndarray, x: Hlo) -> Hlo:
    shape = options.shape
    axes = tuple(range(len(shape) - x.ndim, len(shape)))
    return (
        x if x.shape == shape else builder(x).emit("broadcast_in_dim", result, x, broadcast_dimensions=axes)
    )


BROADCAST = _view(
    Operator[ShapeOptions](
        "broadcast_to",
        lambda options, x: (np.broadcast_to if type(x) is np.ndarray else broadcast_to)(x, options.shape),
        lambda options, x: like(broadcast_to(like(x), options.shape)),
        lambda _, grad, result, x: (grad,),
        _lower_broadcast,
    )
)


class SliceGradient(NamedTuple):
    """A gradient that is zero outside one slice. The tape adds those of an array's slices in place."""

    shape: Shape
    key: Key
    values: np.ndarray

    def whole(self) -> np.ndarray:
        dx = large_arrays.zeros(self.shape, self.values.dtype)
        copy(NOW, dx[self.key], self.values)
        return dx

    def add_to(self, dx: np.ndarray) -> None:
        part = dx[self.key]
        large_arrays.of_elements(np.add, part, self.values, out=part)


def index_per_axis(key: Key, rank: int) -> list[int | slice]:
    """Returns the index that a slice's key has for each axis of its input."""
    parts: list[Any] = [part for part in key if part is not None]
    at = parts.index(Ellipsis)
    parts[at : at + 1] = [slice(None)] * (rank + 1 - len(parts))
    return parts


def _lower_slice(options: KeyOptions, result: np.ndarray, x: Hlo) -> Hlo:
    if not result.size:
        return np.broadcast_to(builder(x).constant(0), result.shape)
    ranges = [
        range(length)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        for part, length in zip(index_per_axis(options.key, x.ndim), x.shape)
    ]
    taken = builder(x).emit(
        "slice",
        placeholder([len(span) for span in ranges], x.dtype),
        x,
        start_indices=tuple(min(span[0], span[-1]) for span in ranges),
        limit_indices=tuple(max(span[0], span[-1]) + 1 for span in ranges),
        strides=tuple(abs(span.step) for span in ranges),
    )
    if backwards := tuple(axis for axis, span in enumerate(ranges) if span.step < 0):
        taken = builder(x).emit("reverse", taken, taken, dimensions=backwards)
    return taken.reshape(result.shape)


# Its key has integers, slices, None and one Ellipsis, which keeps the result an array.
SLICE = _view(
    Operator[KeyOptions](
        "slice",
        lambda options, x: x[options.key],
        lambda options, x: like(_stand_in(x, options.key)[options.key]),
        lambda options, grad, result, x: (SliceGradient(x.shape, options.key, grad),),
        _lower_slice,
    )
)


def _gather(options: GatherOptions, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    for index in () if options.wraps else indices:
        gathers.refuse_negative(index)
    if (found := gathers.of_large_rows(x, indices)) is not None:
        return found
    # NumPy takes a 0-d index as a plain integer, and then gives a view.
    return x[tuple(map(np.atleast_1d, indices))].reshape(_infer_gather(options, x, *indices).shape)


def _gather_lengths(options: GatherOptions, x: np.ndarray, *indices: np.ndarray) -> object:
    """A free index takes a step, or the plan would hold for one value of it alone."""
    if any(is_free(*index.ravel()) for index in indices) or not (
        options.wraps or all(np.all(index >= 0) for index in indices)
    ):
        return NotImplemented
    key: Key = (*(index.astype(int) for index in indices), ...)
    return x[key]


def _gather_job(options: GatherOptions, queue: Queue, x: Array, *indices: Array, out: Array) -> object:
    if not gathers.can_gather(x, indices):
        return NotImplemented
    gathers.gather(queue, x, indices, out, options.wraps)
    return None


def _infer_gather(_: GatherOptions, x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    return placeholder(
        broadcast_shapes(*(index.shape for index in indices)) + x.shape[len(indices) :], x.dtype
    )


def _scattered(grad: np.ndarray, shape: Shape, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    """Sums in float64, since many rows may fall on one. `grad` is widened a chunk at a time."""
    sums, step = np.zeros(shape), max(1, (1 << 16) // grad[0].size)
    for start in range(0, len(grad), step):
        chunk = slice(start, start + step)
        np.add.at(sums, tuple(index[chunk] for index in indices), np.asarray(grad[chunk], np.float64))
    return sums


def _gather_gradient(
    _: GatherOptions, grad: np.ndarray, result: np.ndarray, x: np.ndarray, *indices: np.ndarray
) -> Gradients:
    of_indices = [None] * len(indices)
    if not grad.size:
        return np.zeros(x.shape, grad.dtype), *of_indices
    indices = tuple(np.broadcast_arrays(*map(np.atleast_1d, indices)))
    table, row = x.shape[: len(indices)], x.shape[len(indices) :]
    grad = grad.reshape(indices[0].shape + row)
    if gathers.has_large_rows(grad.size, math.prod(row)):
        rows = large_arrays.reshape(grad, (-1, math.prod(row)))
        read = np.ravel_multi_index([index.astype(np.intp) for index in indices], table, mode="wrap")
        return gathers.rows_summed(rows, read.ravel(), math.prod(table)).reshape(x.shape), *of_indices
    # Finding the rows that were read takes about six numbers for each index.
    if grad.dtype == np.float64 or x.size <= grad.size + 6 * indices[0].size:
        return _scattered(grad, x.shape, indices), *of_indices
    flat = np.ravel_multi_index([index.astype(np.intp, copy=False) for index in indices], table, mode="wrap")
    read, places = np.unique(flat, return_inverse=True)
    dx = np.zeros(x.shape, grad.dtype)
    dx.reshape(-1, *row)[read] = _scattered(grad, (len(read), *row), (places.reshape(flat.shape),))
    return dx, *of_indices


def _lower_gather(options: GatherOptions, result: np.ndarray, x: Hlo, *indices: Hlo) -> Hlo:
    if not result.size:
        return np.broadcast_to(builder(x).constant(0), result.shape)
    if not x.size:
        raise IndexError(f"stablehlo: every index into shape {x.shape} is out of range")
    count = len(indices)
    rank = result.ndim - (x.ndim - count)
    signed = [index.astype(np.int64) for index in indices]
    wrapped = [
        np.where(index < 0, index + length, index) if options.wraps else index
        for index, length in zip(signed, x.shape)
    ]
    places = np.stack([np.broadcast_to(index, result.shape[:rank]) for index in wrapped], -1)
    leading = list(range(count))
    numbers = (
        f"#stablehlo.gather<offset_dims = {list(range(rank, result.ndim))}, "
        f"collapsed_slice_dims = {leading}, start_index_map = {leading}, index_vector_dim = {rank}>"
    )
    return builder(x).emit(
        "gather", result, x, places, dimension_numbers=numbers, slice_sizes=(1,) * count + x.shape[count:]
    )


# This indexes the leading axes with integer arrays. A negative index is an error unless it `wraps`.
GATHER = Operator(
    "gather",
    _gather,
    _infer_gather,
    _gather_gradient,
    _lower_gather,
    job=_gather_job,
    inputs=("x", "*indices"),
    keeps_inputs=True,
    on_lengths=_gather_lengths,
    moves=True,
    layout=Layout.ROWS,
)


def _to_front(rank: int, axis: int, count: int = 1) -> tuple[int, ...]:
    """Returns the order of axes that puts `count` of them, from `axis` on, first."""
    return *range(axis, axis + count), *range(axis), *range(axis + count, rank)


def _taken_shape(axis: int, x: np.ndarray, indices: np.ndarray) -> Shape:
    return x.shape[:axis] + indices.shape + x.shape[axis + 1 :]


def _take(options: AxisOptions, x: np.ndarray, indices: np.ndarray) -> np.ndarray:
    (axis,), out = options, empty(_taken_shape(options.axis, x, indices), x.dtype)
    if out.size and is_plain(out) and gathers.can_gather(x, [indices]):
        with suppress(IndexError):  # which NumPy raises below, in its own words
            source = x.transpose(_to_front(x.ndim, axis))
            gathers.gather(
                NOW, source, [indices], out.transpose(_to_front(out.ndim, axis, indices.ndim)), True
            )
            return out
    key: Key = (*[slice(None)] * axis, indices)
    out[...] = x[key]
    return out


def _take_gradient(
    options: AxisOptions, grad: np.ndarray, result: np.ndarray, x: np.ndarray, indices: np.ndarray
) -> Gradients:
    grad = grad.transpose(_to_front(grad.ndim, options.axis, indices.ndim))
    dx, _ = _gather_gradient(GatherOptions(), grad, result, np.moveaxis(x, options.axis, 0), indices)
    return np.moveaxis(dx, 0, options.axis), None


# This is np.take for a large Tensor. It writes its result straight into C order.
TAKE = Operator[AxisOptions](
    "take",
    _take,
    lambda options, x, indices: placeholder(_taken_shape(options.axis, x, indices), x.dtype),
    _take_gradient,
    inputs=("x", "indices"),
    keeps_inputs=True,
)


def _assign(
    options: KeyOptions, x: np.ndarray, value: np.ndarray, out: np.ndarray | None = None
) -> np.ndarray:
    if out is None:
        out = empty(x.shape, x.dtype, memory_order(x.shape, x.strides))
    if out is not x:
        copy(NOW, out, x)
    out[options.key] = value
    return out


def _assign_job(options: KeyOptions, queue: Queue, x: Array, value: Array, out: Array) -> object:
    if any(isinstance(part, np.ndarray) for part in options.key):
        return NotImplemented
    if out is not x:
        copy(queue, out, x)
    target = out[options.key]
    copy(queue, target, value[(0,) * (value.ndim - target.ndim) + (...,)])
    return None


def _infer_assign(options: KeyOptions, x: np.ndarray, value: np.ndarray) -> np.ndarray:
    # Elements of no size take NumPy's checks at no cost in memory.
    np.empty(x.shape, [])[options.key] = np.empty(value.shape, [])
    return like(x)


def _assigned_from(shape: Shape, value_shape: Shape, key: Key) -> np.ndarray:
    """Returns, for each element, the flat index of the value that it was given last, or -1."""
    source = np.full(shape, -1)
    source[key] = np.arange(math.prod(value_shape)).reshape(value_shape)
    return source


def _assign_gradient(
    options: KeyOptions, grad: np.ndarray, _: np.ndarray, x: np.ndarray, value: np.ndarray
) -> Gradients:
    source = _assigned_from(x.shape, value.shape, options.key)
    changed = source >= 0
    return (
        lambda: np.where(changed, 0, grad),
        lambda: np.bincount(source[changed], grad[changed].astype(float), value.size).reshape(value.shape),
    )


def _lower_assign(options: KeyOptions, _: np.ndarray, x: Hlo, value: Hlo) -> Hlo:
    source = _assigned_from(x.shape, value.shape, options.key)
    return np.where(source >= 0, value.astype(x.dtype).reshape(-1)[source], x) if value.size else x


ASSIGN = Operator(
    "assign",
    _assign,
    _infer_assign,
    _assign_gradient,
    _lower_assign,
    job=_assign_job,
    inputs=("x", "value"),
    overwrites="x",
)


def _infer_concatenation(options: AxisOptions, *parts: np.ndarray) -> np.ndarray:
    axis = options.axis
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    if any(
        part.ndim != parts[0].ndim or (part.shape[:axis], part.shape[axis + 1 :]) != (before, after)
        for part in parts
    ):
        shapes = ", ".join(str(part.shape) for part in parts)
        raise ValueError(f"concatenate: shapes may differ only along axis {axis}, not as {shapes} do")
    return placeholder(
        (*before, sum(part.shape[axis] for part in parts), *after),
        np.result_type(*{part.dtype for part in parts}),
    )


def part_keys(parts: Iterable[Typed], axis: int) -> list[Key]:
    """Returns the index of each part in the concatenation."""
    keys: list[Key] = []
    start = 0
    for part in parts:
        keys.append((*[slice(None)] * axis, slice(start, start + part.shape[axis])))
        start += part.shape[axis]
    return keys


def _join(
    options: AxisOptions, queue: Queue, *parts: Array, out: Array, placed: Container[int] = ()
) -> Array:
    """The parts numbered in `placed` were computed where they belong in `out`."""
    for number, (part, key) in enumerate(zip(parts, part_keys(parts, options.axis))):
        if number not in placed and not same(part.shape[options.axis], 0):
            copy(queue, out[key], part)
    return out


def _concatenate(options: AxisOptions, *parts: np.ndarray) -> np.ndarray:
    if sum([part.size for part in parts]) < 2 * large_arrays.MANY:
        with suppress(ValueError):  # which is raised below, in better words
            return np.concatenate(parts, options.axis)
    result = _infer_concatenation(options, *parts)
    orders = {memory_order(part.shape, part.strides) for part in parts}
    if len(orders) > 1:
        # NumPy must choose the order, since the bits of a later sum depend on it.
        return np.concatenate(parts, options.axis)
    out = empty(result.shape, result.dtype, orders.pop())
    _join(options, NOW, *parts, out=out)
    return out


def _lower_concatenation(options: AxisOptions, result: np.ndarray, *parts: Hlo) -> Hlo:
    return builder(parts[0]).emit(
        "concatenate", result, *(part.astype(result.dtype) for part in parts), dimension=options.axis
    )


CONCATENATE = Operator[AxisOptions](
    "concatenate",
    _concatenate,
    _infer_concatenation,
    lambda options, grad, _, *parts: [grad[key] for key in part_keys(parts, options.axis)],
    _lower_concatenation,
    job=_join,
    inputs=("*parts",),
    on_lengths=lambda options, *parts: np.concatenate(parts, options.axis),
    moves=True,
    joins=True,
    layout=Layout.LARGEST,
    strided=True,
)

BIT_CAST = Operator[CastOptions](
    "bit_cast",
    lambda options, x: x.view(options.dtype).copy(),
    lambda options, x: like(x, options.dtype),
    moves=True,
)
