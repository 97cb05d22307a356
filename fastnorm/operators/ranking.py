"""The largest or smallest elements along an axis. Only plans have it."""

import math
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32
from fastnorm.launch.indexing import indexing
from fastnorm.operators.base import Layout, Operator, like
from fastnorm.operators.options import TopOptions


def _top(options: TopOptions, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of equal elements the first comes first, and NaN is the largest."""
    count, largest = options
    if largest:
        places = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., :count]
    else:
        places = np.argsort(x, stable=True)[..., :count]
    return np.take_along_axis(x, places, -1), places


_TOP = Operator[TopOptions](
    "top_k",
    _top,
    lambda options, x: tuple(like(x, one, (*x.shape[:-1], options.k)) for one in (x.dtype, np.int64)),
    job=lambda options, queue, x, out: indexing.top(queue, x, options.k, options.largest, out),
    layout=Layout.C_ORDER,
)


def top_k(x: Any, count: int, axis: int, largest: bool) -> tuple[Any, ...]:
    """The values of a traced array in order, and their places."""
    lines, length = x.swapaxes(axis, -1), x.shape[axis]
    # NumPy sorts whole rows of the types that have no kernel. As results, those count against the limit.
    ranked = count if COMPUTE_TYPES.get(x.dtype, x.dtype) == FLOAT32 else length
    rows = lines.reshape(math.prod(lines.shape[:-1]), length)
    found = x._apply(_TOP, [rows], TopOptions(ranked, largest))
    return tuple(one[:, :count].reshape(*lines.shape[:-1], count).swapaxes(axis, -1) for one in found)
