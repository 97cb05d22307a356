"""Indexing with arrays of integers."""

from collections.abc import Sequence

import numpy as np

from fastnorm._native.system._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT64
from fastnorm.jobs.copies import copy, is_plain
from fastnorm.jobs.queue import NOW, Array, Queue
from fastnorm.jobs.reductions import total
from fastnorm.runtime import isa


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
    queue.launch(isa.elementwise[FLOAT64].gather, (out, x, *indices), (wraps,))


def rows_at(table: np.ndarray, places: np.ndarray) -> np.ndarray:
    """``table[places]`` for a matrix, in C order."""
    if not (places.size and places.ndim < MOST_AXES and can_gather(table, [places])):
        return np.take(table, places, 0)
    out = NOW.empty((*places.shape, table.shape[1]), table.dtype)
    gather(NOW, table, [places], out)
    return out


def rows_summed(rows: np.ndarray, places: np.ndarray, count: int) -> np.ndarray:
    """A matrix of `count` rows, each the accurate sum of the `rows` that have its place."""
    sums, order = NOW.empty((count, rows.shape[1]), rows.dtype), np.argsort(places, stable=True)
    copy(NOW, sums, np.zeros((), rows.dtype))
    read, starts, repeats = np.unique(places[order], return_index=True, return_counts=True)
    # Places that come equally often are summed together. Of n rows, that makes under sqrt(2n) rounds.
    for times in np.unique(repeats):
        alike = repeats == times
        sums[read[alike]] = total(rows_at(rows, order[starts[alike, None] + np.arange(times)]), (1,))[:, 0]
    return sums
