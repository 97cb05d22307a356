"""Turns a norm's axes and an array's strides into the kernels' description of its groups."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape, axis_index, integer
from fastnorm.arrays.memory import Order, is_dense, memory_order

RUNS, COLUMNS = range(2)
# Planes smaller than this fill the vectors better side by side, as columns.
_SHORTEST_PLANE = 32
# Sums over rows for the weights' gradients are shared out in slabs of at least this many rows.
_SLAB_ROWS = 32
_MOST_SLABS = 64


class Runs(NamedTuple):
    """See norm_runs.pxi."""

    groups: int
    pieces: int
    length: int
    group_step: int
    piece_step: int
    along_row: bool = False
    period: int = 1
    piece_channels: int = 1


class Columns(NamedTuple):
    """See norm_columns.pxi."""

    outer: int
    rows: int
    columns: int
    span: int = 1
    down_rows: bool = False
    repeat: int = 1


class Layout(NamedTuple):
    grouping: tuple[Any, ...]
    order: Order  # in which the kernel reads and writes
    ready: bool  # x lies in that order already
    result_order: Order
    compute: np.dtype
    weight_shape: Shape
    weight_order: Order | None  # if the kernel does not read the weights in C order
    slabs: int


def _layout(
    array: tuple[Shape, Shape, np.dtype],
    groups: Runs | Columns,
    order: Order,
    weight_axes: Sequence[int],
    slabs: int,
) -> Layout:
    shape, strides, dtype = array
    ascending = sorted(weight_axes)
    weight_order = tuple(ascending.index(axis) for axis in order if axis in weight_axes)
    return Layout(
        (RUNS if isinstance(groups, Runs) else COLUMNS, *groups),
        order,
        is_dense(shape, strides, dtype.itemsize, order),
        memory_order(shape, strides),
        COMPUTE_TYPES[dtype],
        tuple(shape[axis] for axis in ascending),
        None if list(weight_order) == sorted(weight_order) else weight_order,
        slabs,
    )


def _split(shape: Shape, order: Order, middle: Sequence[int]) -> tuple[int, int] | None:
    """The sizes outside and inside the `middle` axes in memory; None if others lie among them."""
    long_axes = [axis for axis in order if shape[axis] > 1]
    places = [place for place, axis in enumerate(long_axes) if axis in middle]
    start, stop = (places[0], places[-1] + 1) if places else (len(long_axes), len(long_axes))
    if stop - start != len(places):
        return None
    return math.prod(shape[a] for a in long_axes[:start]), math.prod(shape[a] for a in long_axes[stop:])


def _require_values(function: str, count: int, shape: Shape) -> None:
    if count == 0:
        raise ValueError(f"{function}: x of shape {shape} has no elements to take statistics over")


def normalized_axes(function: str, axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    axes = [axis_index(function, "axis", one, rank) for one in (axis if isinstance(axis, tuple) else [axis])]
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"{function}: axis must name one or more axes, each once, not {axis}")
    return tuple(sorted(axes))


def channel_index(function: str, shape: Shape, channel_axis: int, least_rank: int = 2) -> int:
    if len(shape) < least_rank:
        raise ValueError(f"{function}: x must have at least {least_rank} axes, not shape {shape}")
    return axis_index(function, "channel_axis", channel_axis, len(shape))


@lru_cache(256, typed=True)
def _over_axes(function: str, shape: Shape, strides: Shape, dtype: np.dtype, axis: Any) -> Layout:
    axes = normalized_axes(function, axis, len(shape))
    count = math.prod(shape[one] for one in axes)
    _require_values(function, count, shape)
    order = memory_order(shape, strides)
    split = _split(shape, order, axes)
    if split is None:
        order = tuple(sorted(order, key=lambda one: one in axes))
    rows = math.prod(shape) // count
    outer, inner = split or (rows, 1)
    groups = (
        Runs(rows, 1, count, count, 0, True) if inner == 1 else Columns(outer, count, inner, down_rows=True)
    )
    slabs = min(_MOST_SLABS, -(-rows // _SLAB_ROWS))
    return _layout((shape, strides, dtype), groups, order, axes, slabs)


def over_axes(function: str, x: np.ndarray, axis: Any) -> Layout:
    """Layer and RMS norm: a weight for each element of a group."""
    if type(axis) is not int:
        axis = normalized_axes(function, tuple(axis) if isinstance(axis, list) else axis, x.ndim)
    return _over_axes(function, x.shape, x.strides, x.dtype, axis)


@lru_cache(256)
def _by_channel(array: tuple[Shape, Shape, np.dtype], axis: int, sums: bool) -> Layout:
    shape, strides, _ = array
    channels, order = shape[axis], memory_order(shape, strides)
    outer, inner = _split(shape, order, [axis]) or (0, 0)
    if channels == 1:
        outer, inner = 1, outer
    groups: Runs | Columns
    if inner < _SHORTEST_PLANE:
        groups = Columns(1, outer, channels * inner, span=inner, repeat=inner)
    elif sums:
        groups = Runs(channels, outer, inner, inner, channels * inner, period=channels)
    else:
        groups = Runs(outer * channels, 1, inner, inner, 0, period=channels)
    return _layout(array, groups, order, [axis], 1)


def by_channel(function: str, x: np.ndarray, channel_axis: int, *, sums: bool) -> Layout:
    """Batch and channel norm. `sums` says whether the kernel sums over each channel."""
    return _by_channel((x.shape, x.strides, x.dtype), channel_index(function, x.shape, channel_axis), sums)


def channel_count(function: str, shape: Shape, channel_axis: int) -> int:
    """The number of values in one channel, which statistics need to be at least one."""
    axis = channel_index(function, shape, channel_axis)
    count = math.prod(shape[:axis] + shape[axis + 1 :])
    _require_values(function, count, shape)
    return count


@lru_cache(256)
def _by_group(function: str, array: tuple[Shape, Shape, np.dtype], axis: int, span: int) -> Layout:
    shape, strides, _ = array
    batch, channels, plane = shape[0], shape[axis], math.prod(shape[1:axis] + shape[axis + 1 :])
    _require_values(function, span * plane, shape)
    order = memory_order(shape, strides)
    outer, inner = _split(shape, order, [axis]) or (0, 0)
    batch_is_outermost = batch <= 1 or next(one for one in order if shape[one] > 1) == 0
    groups: Runs | Columns
    if batch_is_outermost and inner == 1 and channels > 1:
        groups = Columns(batch, plane, channels, span)
    else:
        if not (batch_is_outermost and (outer == batch or channels == 1)):
            order = (0, axis, *(one for one in order if one not in (0, axis)))
        groups = Runs(
            batch * channels // span, span, plane, span * plane, plane, False, channels // span, span
        )
    return _layout(array, groups, order, [axis], batch)


def _sample_channel_index(function: str, shape: Shape, channel_axis: int, least_rank: int) -> int:
    axis = channel_index(function, shape, channel_axis, least_rank)
    if axis == 0:
        raise ValueError(f"{function}: channel_axis must not be {channel_axis}, which is the batch's axis")
    return axis


def by_group(function: str, x: np.ndarray, channel_axis: int, num_groups: int) -> Layout:
    axis = _sample_channel_index(function, x.shape, channel_axis, 2)
    channels = x.shape[axis]
    span, left_over = divmod(channels, integer(function, "num_groups", num_groups, 1))
    if left_over:
        raise ValueError(f"{function}: num_groups must divide the {channels} channels, not be {num_groups}")
    return _by_group(function, (x.shape, x.strides, x.dtype), axis, span)


def by_instance(function: str, x: np.ndarray, channel_axis: int) -> Layout:
    axis = _sample_channel_index(function, x.shape, channel_axis, 3)
    return _by_group(function, (x.shape, x.strides, x.dtype), axis, 1)
