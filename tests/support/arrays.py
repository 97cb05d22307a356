"""Making test arrays, and comparing them."""

import zlib

import ml_dtypes
import numpy as np
import pytest

FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DTYPES = tuple(
    map(np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, np.float64))
)

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def compute_type(dtype):
    return FLOAT64 if dtype == FLOAT64 else FLOAT32


def normal(shape, dtype=FLOAT32, seed="x"):
    """Unit-normal values that depend only on the arguments."""
    rng = np.random.default_rng(zlib.crc32(f"{seed}{shape}".encode()))
    return rng.standard_normal(shape, compute_type(dtype)).astype(dtype, copy=False)


def channels_last(x):
    """The same shape and values, with axis 1 innermost in memory."""
    return np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)


LAYOUTS = {"first": np.ascontiguousarray, "last": channels_last}
each_layout = pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)


def memory_order(x):
    """The axes longer than 1, from the outermost in memory."""
    return sorted((axis for axis in range(x.ndim) if x.shape[axis] > 1), key=lambda axis: -x.strides[axis])


def copy_into(buffer, x, offset=0):
    """A copy of the dense array x, with the same strides, `offset` bytes into a buffer."""
    copy = np.ndarray(x.shape, x.dtype, buffer, offset, x.strides)
    copy[...] = x
    return copy


class Guarded:
    """A copy of a dense array inside a larger one. Its guards are NaN, so a stray read shows too."""

    # Not the pattern of fresh scratch, which a stray write might be copying.
    MARK = b"\xfd\xff"

    def __init__(self, x):
        # The margin is an odd number of elements, to start off every vector boundary.
        self._guard = self.MARK * (67 * x.itemsize // 2)
        self._memory = bytearray(self._guard + bytes(x.nbytes) + self._guard)
        self.array = copy_into(self._memory, x, len(self._guard))

    def intact(self):
        return self._memory.startswith(self._guard) and self._memory.endswith(self._guard)


def assert_same_bits(actual, expected, label=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
    bits = f"u{actual.itemsize}"
    differs = actual.view(bits) != expected.view(bits)
    if differs.any():
        at = tuple(np.argwhere(differs)[0].tolist())
        pytest.fail(
            f"{label}: {differs.sum()} of {differs.size} differ; at {at}, {actual[at]} != {expected[at]}"
        )


def last_place(exact, dtype):
    """One unit in the last place of a half type; nothing for the wider types."""
    if dtype.itemsize > 2:
        return 0
    info = ml_dtypes.finfo(dtype)
    return np.ldexp(float(info.eps), np.frexp(np.maximum(np.abs(exact), float(info.tiny)))[1] - 1)


def bound_for(exact, dtype, magnitude=None):
    """The promised accuracy of a norm, which is relative to a magnitude of 1 + |exact|."""
    magnitude = 1 + np.abs(exact) if magnitude is None else magnitude
    return (1e-13 if dtype == FLOAT64 else 2e-6) * magnitude + last_place(exact, dtype)


def assert_within(actual, exact, bound, label=""):
    """NaN and infinity must be in the same places."""
    assert actual.shape == np.shape(exact), label
    actual = actual.astype(np.float64)
    with np.errstate(invalid="ignore"):
        close = (np.abs(actual - exact) <= bound) & np.isfinite(exact)
    if close.all():
        return
    wrong = ~(close | (actual == exact) | (np.isnan(actual) & np.isnan(exact)))
    if wrong.any():
        at = tuple(np.argwhere(wrong)[0].tolist())
        pytest.fail(
            f"{label}: {wrong.sum()} of {wrong.size} wrong; at {at}, {actual[at]} is not within "
            f"{np.broadcast_to(bound, wrong.shape)[at]:.3g} of {exact[at]}"
        )
