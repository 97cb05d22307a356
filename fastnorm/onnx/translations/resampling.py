"""Resize along one axis as weighted sums of gathered values, for what the kernel lacks.

The weights are arithmetic on lengths, so they fold into constants unless a length is free.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.jobs.resize import ROUNDINGS, Stretch
from fastnorm.onnx.translations.table import Context


class Filter(NamedTuple):
    cubic: float | None  # the coefficient, or None for linear
    antialias: bool
    exclude_outside: bool

    @property
    def radius(self) -> int:
        return 1 if self.cubic is None else 2

    def weights(self, distance: Any) -> Any:
        if (a := self.cubic) is None:
            return np.maximum(1 - distance, 0)
        near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
        far = a * (distance - 1) * (distance - 2) * (distance - 2)
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


def _real(context: Context, length: int) -> Any:
    return context.number(length).astype(np.float64)


def float_indices(context: Context, count: int) -> Any:
    """In the narrowest float that holds them all."""
    return context.arange(count).astype(np.float32 if count <= 1 << 24 else np.float64)


def coordinates(context: Context, stretch: Stretch, region: Any = None) -> Any:
    """Where each output lies among the inputs. `region` has the fractions at which a crop starts and ends."""
    at = context.arange(stretch.size).astype(np.float64)
    length, size = _real(context, stretch.length), _real(context, stretch.size)
    if region is not None:
        start, end = region[0] * (length - 1), region[1] * (length - 1)
        return np.where(size > 1, start + at * (end - start) / np.maximum(size - 1, 1), (start + end) / 2)
    if stretch.corners:
        return at * (length - 1) / np.maximum(size - 1, 1)
    at = at + stretch.offset
    found = (at / stretch.scale if stretch.scale else at * length / size) - stretch.offset + stretch.shift
    if stretch.symmetric and stretch.scale:
        found = found + (length - size / stretch.scale) / 2
    return np.where(size > 1, found, 0) if stretch.lone_is_first else found


def along(vector: Any, axis: int, rank: int) -> Any:
    return vector.reshape(*vector.shape, *[1] * (rank - 1 - axis))


def taken(context: Context, x: Any, axis: int, places: Any) -> Any:
    """Beyond its ends, the axis repeats them."""
    inside = np.minimum(np.maximum(places.astype(np.int64), 0), context.number(x.shape[axis] - 1))
    return x[(*[slice(None)] * axis, inside)]


def nearest(context: Context, x: Any, axis: int, where: Any, rounding: str) -> Any:
    rounds_up, nudge = ROUNDINGS[rounding]
    return taken(context, x, axis, (np.ceil if rounds_up else np.floor)(where + nudge))


def _weights(context: Context, kind: Filter, length: int, places: Any, where: Any, width: Any) -> Any:
    """The taps are along the last axis of `places`."""
    weights = kind.weights(abs(places - where[..., None]) / width)
    if kind.exclude_outside:
        weights = np.where((places >= 0) & (places < _real(context, length)), weights, 0)
    return weights / weights.sum(-1, keepdims=True)


def computed_in(x: Any) -> np.dtype:
    return x.dtype if is_float(x.dtype) else np.promote_types(x.dtype, np.float32)


def interpolated(context: Context, x: Any, axis: int, where: Any, kind: Filter) -> Any:
    places = np.floor(where)[:, None] + np.arange(1 - kind.radius, 1 + kind.radius)
    weights = _weights(context, kind, x.shape[axis], places, where, 1).astype(computed_in(x))
    terms = (
        taken(context, x, axis, places[:, tap]) * along(weights[:, tap].copy(), axis, x.ndim)
        for tap in range(2 * kind.radius)
    )
    return reduce(np.add, terms)


def _inputs_between(stretch: Stretch, steps: int) -> int:
    """How far apart two outputs lie at most, that are so many steps apart."""
    if stretch.corners:
        return -(-steps * (stretch.length - 1) // max(stretch.size - 1, 1))
    return math.ceil(steps / stretch.scale) if stretch.scale else -(-steps * stretch.length // stretch.size)


def antialiased(
    context: Context, x: Any, axis: int, stretch: Stretch, where: Any, kind: Filter, band: int
) -> Any:
    """The filter is as much wider as the axis shrinks. Each `band` of outputs is one matrix product."""
    length, size, scale = stretch[:3]
    reach = math.ceil(kind.radius / min(scale, 1)) if scale else kind.radius * -(-length // size)
    width = max(1 / scale, 1) if scale else np.maximum(_real(context, length) / _real(context, size), 1)
    bands, taps = -(-size // band), 2 * reach + _inputs_between(stretch, band - 1)
    where = taken(context, where, 0, context.arange(bands * band)).reshape(bands, band)
    places = np.floor(where[:, :1]) + (context.arange(taps) - context.number(reach - 1))
    weights = _weights(context, kind, length, places[:, None], where, width).astype(computed_in(x))
    x = np.moveaxis(x, axis, 0)
    rows = taken(context, x, 0, places).astype(weights.dtype, copy=False)
    y = weights @ rows.reshape(bands, taps, math.prod(x.shape[1:]))
    return np.moveaxis(y.reshape(bands * band, *x.shape[1:])[:size], 0, axis)
