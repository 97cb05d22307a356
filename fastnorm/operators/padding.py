"""Padding by free lengths. A concatenation has no part that may be empty, so it would take a guard."""

from typing import Any

import numpy as np

from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.operators.base import Operator

# Before and after, for each axis.
Widths = tuple[tuple[Any, Any], ...]


def _infer(x: np.ndarray, _: np.ndarray, widths: Widths) -> np.ndarray:
    return placeholder([length + sum(pair) for length, pair in zip(x.shape, widths, strict=True)], x.dtype)


def _job(queue: Queue, x: Array, fill: Array, widths: Widths, out: Array) -> None:
    for axis, (before, after) in enumerate(widths):
        # No Job may be empty, so each margin reaches one element into x's place.
        for width, margin in ((before, slice(before + 1)), (after, slice(before + x.shape[axis] - 1, None))):
            if width != 0:
                copy(queue, out[(*[slice(None)] * axis, margin)], fill)
    copy(queue, out[tuple(slice(before, before + one) for one, (before, _) in zip(x.shape, widths))], x)


# Its second input is the scalar that fills the margins.
PAD = Operator(
    "pad",
    lambda x, fill, widths: np.pad(x, widths, constant_values=fill),
    _infer,
    job=_job,
    moves=True,
    strided=True,
)
