"""Indexing with arrays of integers."""

import math
from collections.abc import Sequence

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT64
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.elementwise import GatherCall
from fastnorm.launch.elementwise import large_arrays
from fastnorm.launch.elementwise.copies import copied, copy, dense, is_plain
from fastnorm.launch.indexing.indexing import scatter

# A sum of more rows than this is taken in float64.
_MOST_NARROW_TERMS = 8
_SHORTEST_ROW = 16


def can_gather(x: Array, indices: Sequence[Array]) -> bool:
    return (
        0 not in x.shape
        and is_plain(x)
        and all(is_plain(index) and index.dtype.kind in "iu" for index in indices)
    )


def refuse_negative(indices: np.ndarray) -> None:
    """Guards a step in NumPy, which would count negative indices from the end."""
    if indices.size and (least := indices.astype(np.int64, copy=False).min()) < 0:
        raise IndexError(f"index {least} is out of range")


def gather(queue: Queue, x: Array, indices: Sequence[Array], out: Array, wraps: bool = False) -> None:
    """Does ``out[...] = x[*indices]``, in one dtype.

    An index out of range is an IndexError when the Job runs. So is a negative one, unless it `wraps`.
    """
    queue.launch(
        kernels.elementwise[FLOAT64].gather, GatherCall(out=out, source=x, indices=indices, wraps=wraps)
    )


def has_large_rows(size: int, row_size: int) -> bool:
    """Returns whether the kernels beat NumPy at moving so many elements in such rows."""
    return size >= large_arrays.MANY and row_size >= _SHORTEST_ROW


def of_large_rows(x: np.ndarray, indices: Sequence[np.ndarray]) -> np.ndarray | None:
    """Returns ``x[*indices]``, or None if NumPy is quicker, has another memory order, or will raise."""
    index, row = indices[0], x.shape[1:]
    if not (
        len(indices) == 1
        and has_large_rows(index.size * math.prod(row), math.prod(row))
        and x.flags.c_contiguous
        and index.flags.c_contiguous
        and index.ndim + len(row) <= MOST_AXES
        and can_gather(x, indices)
    ):
        return None
    out = NOW.empty(index.shape + row, x.dtype)
    try:
        gather(NOW, x, indices, out, wraps=True)
    except IndexError:
        return None
    return out


def rows_at(table: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns ``table[indices]`` for a matrix, in C order. No index may be negative."""
    if not (indices.size and indices.ndim < MOST_AXES and can_gather(table, [indices])):
        refuse_negative(indices)
        return np.take(table, indices, 0)
    out = NOW.empty((*indices.shape, table.shape[1]), table.dtype)
    gather(NOW, table, [indices], out)
    return out


def _index_add(rows: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    sums = NOW.empty((1, count, rows.shape[1]), rows.dtype)
    copy(NOW, sums, np.zeros((), rows.dtype))
    if rows.size:
        scatter(NOW, sums, indices[None, :, None], rows[None], "add", False, sums)
    return sums[0]


def rows_summed(rows: np.ndarray, indices: np.ndarray, count: int) -> np.ndarray:
    """Returns a matrix of `count` rows, each the accurate sum of the `rows` that have its index."""
    rows, indices = dense(NOW, rows, COMPUTE_TYPES[rows.dtype], (0, 1)), indices.astype(np.int64)
    sums, is_frequent = _index_add(rows, indices, count), np.bincount(indices) > _MOST_NARROW_TERMS
    if rows.dtype != FLOAT64 and (frequent := is_frequent.nonzero()[0]).size:
        (chosen,) = is_frequent[indices].nonzero()
        wide = copied(NOW, rows_at(rows, chosen), FLOAT64)
        sums[frequent] = _index_add(wide, frequent.searchsorted(indices[chosen]), frequent.size)
    return sums
