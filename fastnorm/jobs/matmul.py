"""Matrix products on fastnorm's own threads. Callers have checked the shapes."""

import numpy as np

from fastnorm._native.system._pool import empty
from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.transitional import deliver, overlaps
from fastnorm.runtime import isa


def matmul(a: np.ndarray, b: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """``np.matmul``, which also takes what the kernel does not."""
    plain = a.dtype == b.dtype and a.dtype in (FLOAT32, FLOAT64) and a.flags.aligned and b.flags.aligned
    if not (plain and a.size and b.size and 2 <= a.ndim <= 4 and 2 <= b.ndim <= 4):
        return np.matmul(a, b, out=out)
    shape = (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    fits = out is not None and out.strides[-1] == out.itemsize and not overlaps(out, a, b)
    result = out if fits and out is not None else empty(shape, a.dtype)
    if b.itemsize not in b.strides[-2:]:
        b = b.copy()
    if b.ndim == 2 and a.flags.c_contiguous and result.flags.c_contiguous:
        factors = [a.reshape(1, 1, -1, a.shape[-1]), b[None, None], result.reshape(1, 1, -1, shape[-1])]
    else:
        batch = (1, 1, *shape)[-4:-2]
        factors = [
            np.broadcast_to(one, batch + one.shape[-2:]) if one.shape[:-2] != batch else one
            for one in (a, b, result)
        ]
    isa.convolution[a.dtype].matmul(*factors)
    return deliver(result, out)
