"""Indexing with arrays of integers."""

from collections.abc import Sequence

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT64
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import copied, copy, dense, is_plain
from fastnorm.launch.indexing.indexing import scatter

# A sum of more rows than this is taken in float64.
_MOST_NARROW_TERMS = 8


def can_gather(x: Array, indices: Sequence[Array]) -> bool:
    return (
        0 not in x.shape and is_plain(x) and all(is_plain(one) and one.dtype.kind in "iu" for one in indices)
    )


def refuse_negative(indices: np.ndarray) -> None:
    """For a step in NumPy, which would count them from the end."""
    if indices.size and (least := indices.astype(np.int64, copy=False).min()) < 0:
        raise IndexError(f"index {least} is out of range")


def gather(queue: Queue, x: Array, indices: Sequence[Array], out: Array, wraps: bool = False) -> None:
    """``out[...] = x[*indices]``, in one dtype. An index out of range is an IndexError when the Job runs.

    So is a negative one, unless it `wraps`.
    """
    queue.launch(kernels.elementwise[FLOAT64].gather, (out, x, *indices), (wraps,))


def rows_at(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``table[places]`` for a matrix, in C order. No place may be negative."""
    if not (places.size and places.ndim < MOST_AXES and can_gather(table, [places])):
        refuse_negative(places)
        return np.take(table, places, 0)
    out = NOW.empty((*places.shape, table.shape[1]), table.dtype)
    gather(NOW, table, [places], out)
    return out


def _added_up(rows: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    sums = NOW.empty((1, count, rows.shape[1]), rows.dtype)
    copy(NOW, sums, np.zeros((), rows.dtype))
    if rows.size:
        scatter(NOW, sums, places[None, :, None], rows[None], "add", False, sums)
    return sums[0]


def rows_summed(rows: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """A matrix of `count` rows, each the accurate sum of the `rows` that have its place."""
    rows, places = dense(NOW, rows, COMPUTE_TYPES[rows.dtype], (0, 1)), places.astype(np.int64)
    sums, is_frequent = _added_up(rows, places, count), np.bincount(places) > _MOST_NARROW_TERMS
    if rows.dtype != FLOAT64 and (frequent := is_frequent.nonzero()[0]).size:
        (chosen,) = is_frequent[places].nonzero()
        wide = copied(NOW, rows_at(rows, chosen), FLOAT64)
        sums[frequent] = _added_up(wide, frequent.searchsorted(places[chosen]), frequent.size)
    return sums
