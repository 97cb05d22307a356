"""What tells the norms apart, and the shapes that follow from it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, cast

import numpy as np

from fastnorm.arrays.arguments import Shape, epsilon, float_type, is_real, shaped
from fastnorm.arrays.region import Region, placeholder
from fastnorm.executor.queue import Array
from fastnorm.launch.elementwise.activations import fused_activation
from fastnorm.launch.norm.layout import (
    NormLayout,
    by_channel,
    by_group,
    by_instance,
    channel_count,
    normalized_axes,
    over_axes,
)
from fastnorm.operators.base import other_axes
from fastnorm.operators.options import NormOptions

Arrays = tuple[np.ndarray, ...]
# A norm gives its output alone, or with its statistics or the sum with its residual.
Results = np.ndarray | Arrays


class Span(Enum):
    """A span says which elements share a mean and a variance."""

    AXES = auto()  # those along the option `axis`
    GROUP = auto()  # a sample's, in a group of channels
    INSTANCE = auto()  # a sample's, in one channel
    BATCH = auto()  # all in one channel


@dataclass(frozen=True)
class Norm:
    """These traits tell the norms apart."""

    name: str
    inputs: tuple[str, ...]
    span: Span
    centres: bool = True
    has_eps: bool = True
    trains: bool = False  # it always returns its statistics


class Grouping(NamedTuple):
    """Seen with the shape `view`, x has its moments taken over `axes`."""

    view: Shape
    axes: tuple[int, ...]
    weight_axes: tuple[int, ...]  # of x itself


def layout_of(norm: Norm, x: Array, options: NormOptions, name: str = "") -> NormLayout:
    """Returns the kernel's layout, and checks the options on the way."""
    name = name or norm.name
    if norm.span is Span.AXES:
        return over_axes(name, x, options.axis)
    if norm.span is Span.GROUP:
        return by_group(name, x, options.channel_axis, options.num_groups)
    if norm.span is Span.INSTANCE:
        return by_instance(name, x, options.channel_axis)
    return by_channel(name, x, options.channel_axis)


def grouping(norm: Norm, shape: Shape, options: NormOptions) -> Grouping:
    if norm.span is Span.AXES:
        axis = tuple(options.axis) if isinstance(options.axis, list) else options.axis
        axes = normalized_axes(norm.name, axis, len(shape))
        return Grouping(shape, axes, axes)
    channel = options.channel_axis % len(shape)
    if norm.span is Span.BATCH:
        return Grouping(shape, other_axes(len(shape), [channel]), (channel,))
    groups = options.num_groups if norm.span is Span.GROUP else shape[channel]
    view = (*shape[:channel], groups, shape[channel] // groups, *shape[channel + 1 :])
    return Grouping(view, other_axes(len(view), [0, channel]), (channel,))


def _check_shape(name: str, argument: str, value: Array | None, shape: Shape) -> None:
    if type(value) is not Region or value.shape != shape or not is_real(value.dtype):
        shaped(name, argument, cast(Array, value), shape)


def infer(norm: Norm, options: NormOptions, x: np.ndarray, *parameters: np.ndarray | None) -> Results:
    name, x = norm.name, placeholder(x.shape, float_type(x.dtype))
    layout = layout_of(norm, x, options)
    for argument, value in zip(norm.inputs[1:], parameters):
        if value is not None or argument not in ("weight", "bias"):
            _check_shape(name, argument, value, x.shape if argument == "residual" else layout.weight_shape)
    if norm.has_eps:
        epsilon(name, options.eps, zero_allowed=norm.span is not Span.BATCH)
    fused_activation(name, options.activation, options.negative_slope)
    if norm.trains:
        channel_count(name, x.shape, options.channel_axis)
    elif not options.statistics:
        return (x, x) if "residual" in norm.inputs else x
    view, axes, _ = grouping(norm, x.shape, options)
    statistic = placeholder([view[axis] for axis in other_axes(len(view), axes)], layout.compute)
    return x, statistic, statistic
