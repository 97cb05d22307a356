"""Resize along one axis as weighted sums of gathered values, for the crops that the kernels lack.

The weights are arithmetic on lengths, so they fold into constants unless a length is free.
"""

import math
from functools import reduce
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.trace import Tracer
from fastnorm.launch.resize.axes import ROUNDINGS, Filter, ResizeAxis
from fastnorm.onnx.translations.table import Context


def _filter_at(kind: Filter, distance: Any) -> Any:
    if kind.radius == 1:
        return np.maximum(1 - distance, 0)
    a = kind.cubic
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _real(context: Context, length: int) -> Any:
    return context.number(length).astype(np.float64)


def float_indices(context: Context, count: int) -> Any:
    """In the narrowest float that holds them all."""
    return context.arange(count).astype(np.float32 if count <= 1 << 24 else np.float64)


def coordinates(context: Context, stretch: ResizeAxis, region: Any) -> Any:
    """Where each output lies among the inputs. `region` has the fractions at which a crop starts and ends."""
    at = context.arange(stretch.size).astype(np.float64)
    length, size = _real(context, stretch.length), _real(context, stretch.size)
    start, end = region[0] * (length - 1), region[1] * (length - 1)
    return np.where(size > 1, start + at * (end - start) / np.maximum(size - 1, 1), (start + end) / 2)


def along(vector: Any, axis: int, rank: int) -> Any:
    return vector.reshape(*vector.shape, *[1] * (rank - 1 - axis))


def taken(context: Context, x: Tracer, axis: int, places: Tracer) -> Any:
    """Beyond its ends, the axis repeats them."""
    inside = np.minimum(np.maximum(places.astype(np.int64), 0), context.number(x.shape[axis] - 1))
    return x[(*[slice(None)] * axis, inside)]


def nearest(context: Context, x: Tracer, axis: int, where: Any, rounding: str) -> Any:
    rounds_up, nudge = ROUNDINGS[rounding]
    return taken(context, x, axis, (np.ceil if rounds_up else np.floor)(where + nudge))


def _weights(context: Context, kind: Filter, length: int, places: Any, where: Any, width: Any) -> Any:
    """The taps are along the last axis of `places`."""
    weights = _filter_at(kind, abs(places - where[..., None]) / width)
    if kind.excludes:
        weights = np.where((places >= 0) & (places < _real(context, length)), weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def computed_in(x: Any) -> np.dtype:
    return x.dtype if is_float(x.dtype) else np.promote_types(x.dtype, np.float32)


def interpolated(context: Context, x: Tracer, axis: int, where: Any, kind: Filter) -> Any:
    places = np.floor(where)[:, None] + np.arange(1 - kind.radius, 1 + kind.radius)
    weights = _weights(context, kind, x.shape[axis], places, where, 1).astype(computed_in(x))
    terms = (
        taken(context, x, axis, places[:, tap]) * along(weights[:, tap].copy(), axis, x.ndim)
        for tap in range(2 * kind.radius)
    )
    return reduce(np.add, terms)


def antialiased(context: Context, x: Tracer, axis: int, stretch: ResizeAxis, where: Any, kind: Filter) -> Any:
    """The filter is as much wider as the axis shrinks, so the number of taps may be free."""
    length, size, scale = stretch[:3]
    reach = math.ceil(kind.radius / min(scale, 1)) if scale else kind.radius * -(-length // size)
    width = max(1 / scale, 1) if scale else np.maximum(_real(context, length) / _real(context, size), 1)
    places = np.floor(where)[:, None] + (context.arange(2 * reach) - context.number(reach - 1))
    weights = _weights(context, kind, length, places, where, width).astype(computed_in(x))
    return (taken(context, x, axis, places) * along(weights, axis, x.ndim)).sum(axis + 1)
