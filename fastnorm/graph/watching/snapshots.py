"""Makes tests of whether an array still has the values that it has now."""

import ctypes
from collections.abc import Callable

import numpy as np
from numpy.lib.array_utils import byte_bounds

from fastnorm._platform import pages
from fastnorm.arrays.arguments import as_array, is_real
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.graph.weights import constants

# Up to here, comparing the bytes is as quick as asking the kernel.
_SMALL = 1 << 17
# Beyond this, a copy and a comparison at every call cost more than any plan saves.
_LARGEST_COMPARED = 1 << 30


def _values(source: object) -> np.ndarray:
    if isinstance(source, np.ndarray):
        return np.asarray(source)
    # PyTorch refuses to convert a tensor that requires a gradient.
    detach = getattr(type(source), "detach", None)
    return as_array(detach(source) if detach else source)


def _summary(array: np.ndarray) -> object:
    return array.shape, array.dtype, array.tobytes()


def _by_pages(source: object, array: np.ndarray) -> Callable[[], bool] | None:
    low, high = byte_bounds(array)
    start, end = low + -low % pages.PAGE, high - high % pages.PAGE
    place = array.__array_interface__
    # What converts by copying has no memory to watch.
    if _values(source).__array_interface__ != place or not (watched := pages.watch(start, end)):
        return None

    def ends() -> tuple[bytes, bytes]:
        """The array's two ends share their pages with other data."""
        return ctypes.string_at(low, start - low), ctypes.string_at(end, high - end)

    kept = ends(), array
    return lambda: _values(source).__array_interface__ == place and watched.untouched() and ends() == kept[0]


def snapshot(source: object) -> Callable[[], bool] | None:
    """`source` is an array or converts to one. None means that it is too large to check."""
    # A lazy array, such as one on disk, would have to be loaded whole.
    is_lazy = not isinstance(source, np.ndarray) and not hasattr(type(source), "__dlpack__")
    if is_lazy and getattr(source, "nbytes", 0) > _LARGEST_COMPARED:
        return None
    array = _values(source)
    size = unbroadcast(array).nbytes
    if size > _SMALL and (test := _by_pages(source, array)):
        return test
    if size > _LARGEST_COMPARED:
        return None
    if array.nbytes <= _SMALL or not is_real(array.dtype) or array.itemsize > 8:
        kept = _summary(array)
        return lambda: _summary(_values(source)) == kept
    copy = constants.interned(array, private=False)
    return lambda: (
        (now := _values(source)).shape == copy.shape
        and constants.same_bits(unbroadcast(now), unbroadcast(copy))
    )
