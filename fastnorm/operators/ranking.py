"""The largest or smallest elements along an axis. Only plans have it."""

import math

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32
from fastnorm.launch.indexing import indexing
from fastnorm.operators.base import Layout, Operator, Traced, applier, like
from fastnorm.operators.options import TopOptions


def _top(options: TopOptions, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of equal elements the first comes first, and NaN is the largest."""
    count, largest = options
    if largest:
        indices = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., :count]
    else:
        indices = np.argsort(x, stable=True)[..., :count]
    return np.take_along_axis(x, indices, -1), indices


_TOP = Operator[TopOptions](
    "top_k",
    _top,
    lambda options, x: tuple(like(x, dtype, (*x.shape[:-1], options.k)) for dtype in (x.dtype, np.int64)),
    job=lambda options, queue, x, out: indexing.top(queue, x, options.k, options.largest, out),
    layout=Layout.C_ORDER,
)


def top_k(x: Traced, count: int, axis: int, largest: bool) -> tuple[Traced, ...]:
    """Returns the largest or smallest values of a traced array in order, and their indices."""
    lines, length = x.swapaxes(axis, -1), x.shape[axis]
    # NumPy sorts whole rows of the types that have no kernel. As results, those count against the limit.
    ranked = count if COMPUTE_TYPES.get(x.dtype, x.dtype) == FLOAT32 else length
    rows = lines.reshape(math.prod(lines.shape[:-1]), length)
    found = applier(x)._apply(_TOP, [rows], TopOptions(ranked, largest))
    return tuple(result[:, :count].reshape(*lines.shape[:-1], count).swapaxes(axis, -1) for result in found)
