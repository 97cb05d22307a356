"""Finds weights that are exactly 16 bits wide, such as those that were trained in a half type."""

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.arguments import FLOAT32, is_float, is_half
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.executor.signatures.products import NarrowCall

# Fewer weights than this come from a cache, where widening them would gain nothing.
FEWEST_NARROW = 1 << 14
# A look at so many values turns most arrays down. It never accepts one.
GLANCE = 256
_FLOAT16 = np.dtype(np.float16)


def _is_exact(floats: np.ndarray, halves: np.ndarray | None, is_bfloat: bool, shares_out: bool) -> bool:
    changes = np.zeros(1, bool)
    call = NarrowCall(
        source=floats, halves=halves, changes=changes, is_bfloat=is_bfloat, shares_out=shares_out
    )
    NOW.launch(kernels.products[FLOAT32].narrow, call)
    return not changes[0]


def narrow(floats: np.ndarray, halves: np.ndarray) -> bool:
    """Copy a dense vector on this thread alone, and return whether every bit was kept."""
    return _is_exact(floats, halves, halves.dtype != _FLOAT16, False)


def half_type_of(array: np.ndarray) -> np.dtype | None:
    """Return a half type that holds every value bit for bit, and that this processor widens quickly."""
    widens_float16 = kernels.products[FLOAT32].converts_halves
    if not (array.dtype.isnative and array.flags.aligned):
        return None
    if is_half(array.dtype):
        return array.dtype if widens_float16 or array.dtype != _FLOAT16 else None
    # Both types leave the last 13 bits of a float32 clear.
    if array.dtype != FLOAT32 or (array.flat[:GLANCE].view(np.uint32) & 0x1FFF).any():
        return None
    floats = array.ravel("K")
    if _is_exact(floats, None, True, True):
        is_float(bfloat16 := np.dtype(_imports.load("ml_dtypes").bfloat16))  # this makes it known
        return bfloat16
    return _FLOAT16 if widens_float16 and _is_exact(floats, None, False, True) else None
