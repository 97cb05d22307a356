"""Operators that move values without changing them."""

import math
from collections.abc import Callable, Container
from dataclasses import replace
from typing import Any

import numpy as np

from fastnorm._native.runtime._pool import empty
from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.lengths import is_free, lengths_in
from fastnorm.arrays.memory import memory_order
from fastnorm.arrays.region import broadcast_shapes, broadcast_to, outline
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.indexing import gathers
from fastnorm.operators.base import Gradients, Hlo, Layout, Operator, like, placeholder

Key = tuple[Any, ...]


def _stand_in(x: Any, options: Any) -> Any:
    """NumPy's own placeholder makes NumPy's own checks, but takes no free length."""
    return outline(x) if lengths_in(options) else like(x)


def _view(name: str, run: Callable[..., Any], *description: Any, **traits: Any) -> Operator:
    return replace(Operator(name, run, *description, **traits), on_lengths=run, is_view=True, moves=True)


RESHAPE = _view(
    "reshape",
    lambda x, shape: x.reshape(shape),
    lambda x, shape: like(_stand_in(x, shape).reshape(shape)),
    lambda grad, _, x, shape: (grad.reshape(x.shape),),
    lambda result, x, shape: x if x.shape == result.shape else x.emit("reshape", result, x),
    job=lambda queue, x, shape, out: copy(queue, out.reshape(x.shape), x),
    layout=Layout.C_ORDER,
)

TRANSPOSE = _view(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda x, axes: like(x.transpose(axes)),
    lambda grad, _, x, axes: (grad.transpose(np.argsort(axes)),),
    lambda result, x, axes: x.emit("transpose", result, x, permutation=axes),
)


def _lower_broadcast(result: np.ndarray, x: Hlo, shape: Shape) -> Hlo:
    axes = tuple(range(len(shape) - x.ndim, len(shape)))
    return x if x.shape == shape else x.emit("broadcast_in_dim", result, x, broadcast_dimensions=axes)


BROADCAST = _view(
    "broadcast_to",
    lambda x, shape: (np.broadcast_to if type(x) is np.ndarray else broadcast_to)(x, shape),
    lambda x, shape: like(broadcast_to(like(x), shape)),
    lambda grad, _, x, shape: (grad,),
    _lower_broadcast,
)


def _slice_gradient(grad: np.ndarray, _: np.ndarray, x: np.ndarray, key: Key) -> Gradients:
    dx = np.zeros(x.shape, grad.dtype)
    dx[key] = grad
    return (dx,)


def _lower_slice(result: np.ndarray, x: Hlo, key: Key) -> Hlo:
    if not result.size:
        return np.broadcast_to(x.constant(0), result.shape)
    parts = [part for part in key if part is not None]
    at = parts.index(Ellipsis)
    parts[at : at + 1] = [slice(None)] * (x.ndim + 1 - len(parts))
    ranges = [
        range(length)[part if isinstance(part, slice) else slice(part, part + 1 or None)]
        for part, length in zip(parts, x.shape)
    ]
    taken = x.emit(
        "slice",
        placeholder([len(one) for one in ranges], x.dtype),
        x,
        start_indices=tuple(min(one[0], one[-1]) for one in ranges),
        limit_indices=tuple(max(one[0], one[-1]) + 1 for one in ranges),
        strides=tuple(abs(one.step) for one in ranges),
    )
    if backwards := tuple(axis for axis, one in enumerate(ranges) if one.step < 0):
        taken = x.emit("reverse", taken, taken, dimensions=backwards)
    return taken.reshape(result.shape)


# Its key has integers, slices, None and one Ellipsis, which keeps the result an array.
SLICE = _view(
    "slice", lambda x, key: x[key], lambda x, key: like(_stand_in(x, key)[key]), _slice_gradient, _lower_slice
)


def _gather(x: np.ndarray, *indices: np.ndarray, wraps: bool = True) -> np.ndarray:
    for one in () if wraps else indices:
        gathers.refuse_negative(one)
    # NumPy takes a 0-d index as a plain integer, and then gives a view.
    return x[tuple(map(np.atleast_1d, indices))].reshape(_infer_gather(x, *indices).shape)


def _gather_lengths(x: Any, *indices: np.ndarray, wraps: bool = True) -> Any:
    """A free index takes a step, or the plan would hold for one value of it alone."""
    if any(is_free(*one.ravel()) for one in indices) or not (
        wraps or all(np.all(one >= 0) for one in indices)
    ):
        return NotImplemented
    return x[(*(one.astype(int) for one in indices), ...)]


def _gather_job(queue: Queue, x: Array, *indices: Array, out: Array, wraps: bool = True) -> Any:
    return gathers.gather(queue, x, indices, out, wraps) if gathers.can_gather(x, indices) else NotImplemented


def _infer_gather(x: np.ndarray, *indices: np.ndarray, wraps: bool = True) -> np.ndarray:
    return placeholder(broadcast_shapes(*(one.shape for one in indices)) + x.shape[len(indices) :], x.dtype)


def _scattered(grad: np.ndarray, shape: Shape, indices: tuple[np.ndarray, ...]) -> np.ndarray:
    """Sums in float64, since many rows may fall on one. `grad` is widened a piece at a time."""
    sums, step = np.zeros(shape), max(1, (1 << 16) // grad[0].size)
    for start in range(0, len(grad), step):
        piece = slice(start, start + step)
        np.add.at(sums, tuple(one[piece] for one in indices), np.asarray(grad[piece], np.float64))
    return sums


def _gather_gradient(grad: np.ndarray, _: np.ndarray, x: np.ndarray, *indices: np.ndarray) -> Gradients:
    others = [None] * len(indices)
    if not grad.size:
        return np.zeros(x.shape, grad.dtype), *others
    indices = tuple(np.broadcast_arrays(*map(np.atleast_1d, indices)))
    table, row = x.shape[: len(indices)], x.shape[len(indices) :]
    grad = grad.reshape(indices[0].shape + row)
    # Finding the rows that were read takes about six numbers for each index.
    if grad.dtype == np.float64 or x.size <= grad.size + 6 * indices[0].size:
        return _scattered(grad, x.shape, indices), *others
    flat = np.ravel_multi_index([one.astype(np.intp, copy=False) for one in indices], table, mode="wrap")
    read, places = np.unique(flat, return_inverse=True)
    dx = np.zeros(x.shape, grad.dtype)
    dx.reshape(-1, *row)[read] = _scattered(grad, (len(read), *row), (places.reshape(flat.shape),))
    return dx, *others


def _lower_gather(result: np.ndarray, x: Hlo, *indices: Hlo, wraps: bool = True) -> Hlo:
    if not result.size:
        return np.broadcast_to(x.constant(0), result.shape)
    if not x.size:
        raise IndexError(f"stablehlo: every index into shape {x.shape} is out of range")
    count = len(indices)
    rank = result.ndim - (x.ndim - count)
    signed = [index.astype(np.int64) for index in indices]
    wrapped = [
        np.where(index < 0, index + length, index) if wraps else index
        for index, length in zip(signed, x.shape)
    ]
    places = np.stack([np.broadcast_to(index, result.shape[:rank]) for index in wrapped], -1)
    leading = list(range(count))
    numbers = (
        f"#stablehlo.gather<offset_dims = {list(range(rank, result.ndim))}, "
        f"collapsed_slice_dims = {leading}, start_index_map = {leading}, index_vector_dim = {rank}>"
    )
    return x.emit(
        "gather", result, x, places, dimension_numbers=numbers, slice_sizes=(1,) * count + x.shape[count:]
    )


# Indexes the leading axes with integer arrays. Plans may ask that no negative index `wraps` to the end.
GATHER = Operator(
    "gather",
    _gather,
    _infer_gather,
    _gather_gradient,
    _lower_gather,
    job=_gather_job,
    keeps_inputs=True,
    on_lengths=_gather_lengths,
    moves=True,
    layout=Layout.ROWS,
)


def _assign(x: np.ndarray, value: np.ndarray, key: Key, out: np.ndarray | None = None) -> np.ndarray:
    if out is None:
        out = empty(x.shape, x.dtype, memory_order(x.shape, x.strides))
    if out is not x:
        copy(NOW, out, x)
    out[key] = value
    return out


def _assign_job(queue: Queue, x: Array, value: Array, key: Key, out: Array) -> Any:
    if any(isinstance(part, np.ndarray) for part in key):
        return NotImplemented
    if out is not x:
        copy(queue, out, x)
    target = out[key]
    return copy(queue, target, value[(0,) * (value.ndim - target.ndim) + (...,)])


def _infer_assign(x: np.ndarray, value: np.ndarray, key: Key) -> np.ndarray:
    # Elements of no size take NumPy's checks at no cost in memory.
    np.empty(x.shape, [])[key] = np.empty(value.shape, [])
    return like(x)


def _assigned_from(shape: Shape, value_shape: Shape, key: Key) -> np.ndarray:
    """For each element, the flat index of the value that it was given last, or -1."""
    source = np.full(shape, -1)
    source[key] = np.arange(math.prod(value_shape)).reshape(value_shape)
    return source


def _assign_gradient(
    grad: np.ndarray, _: np.ndarray, x: np.ndarray, value: np.ndarray, key: Key
) -> Gradients:
    source = _assigned_from(x.shape, value.shape, key)
    changed = source >= 0
    return (
        lambda: np.where(changed, 0, grad),
        lambda: np.bincount(source[changed], grad[changed].astype(float), value.size).reshape(value.shape),
    )


def _lower_assign(_: np.ndarray, x: Hlo, value: Hlo, key: Key) -> Hlo:
    source = _assigned_from(x.shape, value.shape, key)
    return np.where(source >= 0, value.astype(x.dtype).reshape(-1)[source], x) if value.size else x


ASSIGN = Operator(
    "assign", _assign, _infer_assign, _assign_gradient, _lower_assign, job=_assign_job, overwrites=(0,)
)


def _infer_concatenation(*parts: np.ndarray, axis: int) -> np.ndarray:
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


def part_keys(parts: Any, axis: int) -> list[Key]:
    """Where each part lies in the concatenation."""
    keys, start = [], 0
    for part in parts:
        keys.append((*[slice(None)] * axis, slice(start, start + part.shape[axis])))
        start += part.shape[axis]
    return keys


def _join(queue: Queue, *parts: Array, axis: int, out: Array, placed: Container[int] = ()) -> Array:
    """The parts numbered in `placed` were computed where they belong in `out`."""
    for number, (part, key) in enumerate(zip(parts, part_keys(parts, axis))):
        if number not in placed:
            copy(queue, out[key], part)
    return out


def _concatenate(*parts: np.ndarray, axis: int) -> np.ndarray:
    result = _infer_concatenation(*parts, axis=axis)
    orders = {memory_order(one.shape, one.strides) for one in parts}
    if len(orders) > 1:
        # NumPy's choice of order, on which the bits of a later sum depend.
        return np.concatenate(parts, axis)
    return _join(NOW, *parts, axis=axis, out=empty(result.shape, result.dtype, orders.pop()))


def _lower_concatenation(result: np.ndarray, *parts: Hlo, axis: int) -> Hlo:
    return parts[0].emit(
        "concatenate", result, *(part.astype(result.dtype) for part in parts), dimension=axis
    )


CONCATENATE = Operator(
    "concatenate",
    _concatenate,
    _infer_concatenation,
    lambda grad, _, *parts, axis: [grad[key] for key in part_keys(parts, axis)],
    _lower_concatenation,
    job=_join,
    on_lengths=lambda *parts, axis: np.concatenate(parts, axis),
    moves=True,
    joins=True,
    layout=Layout.LARGEST,
    strided=True,
)
