"""One module for each engine, imported only in that engine's own process.

A module has ``VERSION``, a dict of names and versions, and ``OPS``, which maps a case's ``op`` to a
generator function. Given a `Job`, that does all the set-up and yields a `Runner` for each good way to do
the job, or none if the engine cannot. Every runner is checked, and the fastest right one counts.
"""

import numpy as np
from numpy.typing import DTypeLike

EPS = 1e-5  # fastnorm's default
CACHE_LINE = 64


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.empty(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype).reshape(shape)


def private_copy(array: np.ndarray, channels_last: bool = False) -> np.ndarray:
    """A writable copy on a cache line, so that no engine's time rests on where malloc put its input."""
    if channels_last:
        return np.moveaxis(private_copy(np.moveaxis(array, 1, -1)), -1, 1)
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy
