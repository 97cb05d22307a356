"""Indexing with arrays of integers."""

from collections.abc import Sequence

from fastnorm.arrays.arguments import FLOAT64
from fastnorm.jobs.copies import is_plain
from fastnorm.jobs.queue import Array, Queue
from fastnorm.runtime import isa


def can_gather(x: Array, indices: Sequence[Array]) -> bool:
    return (
        0 not in x.shape and is_plain(x) and all(is_plain(one) and one.dtype.kind in "iu" for one in indices)
    )


def gather(queue: Queue, x: Array, indices: Sequence[Array], out: Array) -> None:
    """``out[...] = x[*indices]``, in one dtype. An index out of range is an IndexError when the Job runs."""
    queue.launch(isa.elementwise[FLOAT64].gather, (out, x, *indices))
