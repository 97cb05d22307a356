"""Resize along one axis as a weighted sum of gathers, for what the kernel lacks.

The weights are arithmetic on lengths, so they fold into constants unless a length is free.
"""

import math
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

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


def _taken(context: Context, x: Any, axis: int, places: Any) -> Any:
    """Beyond its ends, the axis repeats them."""
    inside = np.minimum(np.maximum(places.astype(np.int64), 0), context.number(x.shape[axis] - 1))
    return x[(*[slice(None)] * axis, inside)]


def nearest(context: Context, x: Any, axis: int, where: Any, rounding: str) -> Any:
    rounds_up, nudge = ROUNDINGS[rounding]
    return _taken(context, x, axis, (np.ceil if rounds_up else np.floor)(where + nudge))


def filtered(context: Context, x: Any, axis: int, stretch: Stretch, where: Any, kind: Filter) -> Any:
    length, size, scale = stretch[:3]
    reach, width = kind.radius, 1.0
    if kind.antialias:  # the filter is as much wider as the axis shrinks
        reach = math.ceil(reach / min(scale, 1)) if scale else reach * -(-length // size)
        width = max(1 / scale, 1) if scale else np.maximum(_real(context, length) / _real(context, size), 1)
    places = np.floor(where) + (context.arange(2 * reach) - context.number(reach - 1))[:, None]
    weights = kind.weights(abs(places - where) / width)
    if kind.exclude_outside:
        weights = np.where((places >= 0) & (places < _real(context, length)), weights, 0)
    weights = along((weights / weights.sum(0)).astype(x.dtype), axis, x.ndim)
    if kind.antialias:  # the number of taps may be free
        return (_taken(context, x, axis, places) * weights).sum(axis)
    return reduce(np.add, (_taken(context, x, axis, places[tap]) * weights[tap] for tap in range(2 * reach)))
