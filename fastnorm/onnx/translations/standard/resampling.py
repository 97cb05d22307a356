"""Resize along one axis as weighted sums of gathered values, for the crops that the kernels lack.

The weights are arithmetic on lengths, so they fold into constants unless a length is free.
"""

import math
from functools import reduce

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.launch.resize.axes import ROUNDINGS, Filter, ResizeAxis
from fastnorm.onnx.translations.table import Context, along
from fastnorm.operators.base import Traced


def _filter_at(kind: Filter, distance: Traced) -> Traced:
    if kind.radius == 1:
        return np.maximum(1 - distance, 0)
    a = kind.cubic
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = a * (distance - 1) * (distance - 2) * (distance - 2)
    return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _real(context: Context, length: int) -> Traced:
    return context.number(length).astype(np.float64)


def float_indices(context: Context, count: int) -> Traced:
    """Return the indices in the narrowest float type that holds them all."""
    return context.arange(count).astype(np.float32 if count <= 1 << 24 else np.float64)


def coordinates(context: Context, resized: ResizeAxis, region: Traced | tuple[float, float]) -> Traced:
    """Return the input coordinate of each output. `region` has the fractions where a crop starts and ends."""
    at = context.arange(resized.size).astype(np.float64)
    length, size = _real(context, resized.length), _real(context, resized.size)
    start, end = region[0] * (length - 1), region[1] * (length - 1)
    return np.where(size > 1, start + at * (end - start) / np.maximum(size - 1, 1), (start + end) / 2)


def taken(context: Context, x: Traced, axis: int, indices: Traced) -> Traced:
    """Gather along an axis. Indices beyond its ends are clamped."""
    inside = np.minimum(np.maximum(indices.astype(np.int64), 0), context.number(x.shape[axis] - 1))
    return x[(*[slice(None)] * axis, inside)]


def nearest(context: Context, x: Traced, axis: int, centers: Traced, rounding: str) -> Traced:
    rounds_up, nudge = ROUNDINGS[rounding]
    return taken(context, x, axis, (np.ceil if rounds_up else np.floor)(centers + nudge))


def _weights(
    context: Context, kind: Filter, length: int, indices: Traced, centers: Traced, width: Traced | float
) -> Traced:
    """The taps are along the last axis of `indices`."""
    weights = _filter_at(kind, abs(indices - centers[..., None]) / width)
    if kind.excludes:
        weights = np.where((indices >= 0) & (indices < _real(context, length)), weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def computed_in(x: Traced) -> np.dtype:
    return x.dtype if is_float(x.dtype) else np.promote_types(x.dtype, np.float32)


def interpolated(context: Context, x: Traced, axis: int, centers: Traced, kind: Filter) -> Traced:
    indices = np.floor(centers)[:, None] + np.arange(1 - kind.radius, 1 + kind.radius)
    weights = _weights(context, kind, x.shape[axis], indices, centers, 1).astype(computed_in(x))
    terms = (
        taken(context, x, axis, indices[:, tap]) * along(weights[:, tap].copy(), axis, x.ndim)
        for tap in range(2 * kind.radius)
    )
    return reduce(np.add, terms)


def antialiased(
    context: Context, x: Traced, axis: int, resized: ResizeAxis, centers: Traced, kind: Filter
) -> Traced:
    """The filter widens by the factor that the axis shrinks by, so the number of taps may be free."""
    length, size, scale = resized[:3]
    reach = math.ceil(kind.radius / min(scale, 1)) if scale else kind.radius * -(-length // size)
    width = max(1 / scale, 1) if scale else np.maximum(_real(context, length) / _real(context, size), 1)
    indices = np.floor(centers)[:, None] + (context.arange(2 * reach) - context.number(reach - 1))
    weights = _weights(context, kind, length, indices, centers, width).astype(computed_in(x))
    return (taken(context, x, axis, indices) * along(weights, axis, x.ndim)).sum(axis + 1)
