"""Turns a norm's axes and an array's strides into the kernels' description of its groups."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Concatenate, NamedTuple, ParamSpec

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape, axis_index, integer
from fastnorm.arrays.lengths import Length
from fastnorm.arrays.memory import Order, is_dense, memory_order, sizes_around
from fastnorm.arrays.region import Region
from fastnorm.executor.queue import Array
from fastnorm.executor.signatures.norms import Arrangement, NormGroups

# An array's shape, strides and dtype.
_Strided = tuple[Shape, Shape, np.dtype]
_Options = ParamSpec("_Options")


class NormLayout(NamedTuple):
    groups: NormGroups
    order: Order  # in which the kernel reads and writes
    ready: bool  # x lies in that order already
    result_order: Order
    compute: np.dtype
    weight_shape: Shape
    weight_order: Order | None  # if the kernel does not read the weights in C order


def _layout(
    array: _Strided, groups: NormGroups, given: Order, weight_axes: Sequence[int], order: Order | None = None
) -> NormLayout:
    """The array lies in the `given` order, which the kernel keeps unless it needs another `order`."""
    (shape, strides, dtype), order = array, order or given
    if len(weight_axes) == 1:
        weight_shape: Shape = (shape[weight_axes[0]],)
        weight_order = None
    else:
        weight_shape = tuple([shape[axis] for axis in weight_axes])
        places = [weight_axes.index(axis) for axis in order if axis in weight_axes]
        weight_order = None if places == sorted(places) else tuple(places)
    ready = is_dense(shape, strides, dtype.itemsize, order)
    return NormLayout(groups, order, ready, given, COMPUTE_TYPES[dtype], weight_shape, weight_order)


def _cached(
    find: Callable[Concatenate[_Strided, _Options], NormLayout],
) -> Callable[Concatenate[Array, _Options], NormLayout]:
    """Free lengths belong to one plan, and so are not cached. Their layout holds whatever their values."""
    remembered: Callable[..., NormLayout] = lru_cache(256, typed=True)(find)

    def layout_of(x: Array, /, *options: _Options.args, **named: _Options.kwargs) -> NormLayout:
        if not isinstance(x, Region):
            return remembered((x.shape, x.strides, x.dtype), *options)
        scopes = [length.scope for length in x.shape if isinstance(length, Length)]
        with scopes[0].cautious() if scopes else nullcontext():
            return find((x.shape, x.strides, x.dtype), *options, **named)

    return layout_of


def _require_values(function: str, count: int, shape: Shape) -> None:
    if not count:
        raise ValueError(f"{function}: x of shape {shape} has no elements to take statistics over")


def normalized_axes(function: str, axis: int | Sequence[int], rank: int) -> tuple[int, ...]:
    if not isinstance(axis, tuple):
        return (axis_index(function, "axis", axis, rank),)
    axes = [axis_index(function, "axis", given, rank) for given in axis]
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"{function}: axis must name one or more axes, each once, not {axis}")
    return tuple(sorted(axes))


def channel_index(function: str, shape: Shape, channel_axis: int, least_rank: int = 2) -> int:
    if len(shape) < least_rank:
        raise ValueError(f"{function}: x must have at least {least_rank} axes, not shape {shape}")
    return axis_index(function, "channel_axis", channel_axis, len(shape))


@_cached
def _over_axes(array: _Strided, function: str, axis: int | Shape) -> NormLayout:
    shape, strides, _ = array
    axes = normalized_axes(function, axis, len(shape))
    count = math.prod([shape[index] for index in axes])
    _require_values(function, count, shape)
    order = given = memory_order(shape, strides)
    split = sizes_around(shape, order, axes)
    if split is None:
        order = tuple(sorted(order, key=lambda index: index in axes))
    outer, inner = split or (math.prod(shape) // count, 1)
    return _layout(array, NormGroups(Arrangement.OVER_AXES, outer, count, inner), given, axes, order)


def over_axes(function: str, x: Array, axis: int | Sequence[int]) -> NormLayout:
    """Layer and RMS norm have a weight for each element of a group."""
    if type(axis) is not int:
        axis = normalized_axes(function, tuple(axis) if isinstance(axis, list) else axis, x.ndim)
    return _over_axes(x, function, axis)


@_cached
def _by_channel(array: _Strided, axis: int) -> NormLayout:
    shape, strides, _ = array
    order = memory_order(shape, strides)
    outer, inner = sizes_around(shape, order, [axis]) or (0, 0)
    return _layout(array, NormGroups(Arrangement.BY_CHANNEL, outer, shape[axis], inner), order, [axis])


def by_channel(function: str, x: Array, channel_axis: int) -> NormLayout:
    """Batch and channel norm have one group for each channel."""
    axis = channel_index(function, x.shape, channel_axis)
    return _by_channel(x, axis)


def channel_count(function: str, shape: Shape, channel_axis: int) -> int:
    """Returns the number of values in one channel. Statistics need at least one."""
    axis = channel_index(function, shape, channel_axis)
    count = math.prod(shape[:axis] + shape[axis + 1 :])
    _require_values(function, count, shape)
    return count


@_cached
def _by_group(array: _Strided, function: str, axis: int, span: int) -> NormLayout:
    shape, strides, _ = array
    batch, channels, plane = shape[0], shape[axis], math.prod(shape[1:axis] + shape[axis + 1 :])
    _require_values(function, span * plane, shape)
    order = given = memory_order(shape, strides)
    outer, inner = sizes_around(shape, order, [axis]) or (0, 0)
    batch_is_outermost = batch in (0, 1) or next(index for index in order if shape[index] not in (0, 1)) == 0
    sizes = batch, channels, plane, span
    if batch_is_outermost and inner == 1 and channels != 1:
        return _layout(array, NormGroups(Arrangement.CHANNELS_LAST_GROUPS, *sizes), order, [axis])
    if not (batch_is_outermost and (outer == batch or channels == 1)):
        order = (0, axis, *(index for index in order if index not in (0, axis)))
    return _layout(array, NormGroups(Arrangement.PLANAR_GROUPS, *sizes), given, [axis], order)


def _sample_channel_index(function: str, shape: Shape, channel_axis: int, least_rank: int) -> int:
    axis = channel_index(function, shape, channel_axis, least_rank)
    if axis == 0:
        raise ValueError(f"{function}: channel_axis must not be {channel_axis}, which is the batch's axis")
    return axis


def by_group(function: str, x: Array, channel_axis: int, num_groups: int) -> NormLayout:
    axis = _sample_channel_index(function, x.shape, channel_axis, 2)
    channels = x.shape[axis]
    span, left_over = divmod(channels, integer(function, "num_groups", num_groups, 1))
    if left_over:
        raise ValueError(f"{function}: num_groups must divide the {channels} channels, not be {num_groups}")
    return _by_group(x, function, axis, span)


def by_instance(function: str, x: Array, channel_axis: int) -> NormLayout:
    axis = _sample_channel_index(function, x.shape, channel_axis, 3)
    return _by_group(x, function, axis, 1)
