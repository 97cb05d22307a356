"""Copies do what NumPy's assignment does."""

import itertools

import numpy as np
import pytest
from arrays import DTYPES, FLOAT16, FLOAT32, FLOAT64, assert_same_bits
from machines import (
    ELEMENT_TYPES,
    ROUNDS,
    SEED,
    assert_same_values,
    broadcasting_to,
    each_isa,  # noqa: F401
    scattered,
    some_shape,
    values,
)

import fastnorm as fn
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import copy

pytestmark = [pytest.mark.usefixtures("each_isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
# Like a plan's queue, it leaves nothing to NumPy.
KERNELS = type(NOW)()


def test_every_pair_of_dtypes_in_random_layouts():
    rng = np.random.default_rng(SEED)
    for source, to in [*itertools.product(ELEMENT_TYPES, repeat=2)] * 3 * ROUNDS:
        shape = some_shape(rng)
        x = values(rng, broadcasting_to(rng, shape), source, to.kind not in "iu" or source not in DTYPES)
        x = scattered(rng, np.asarray(abs(x)) if to.kind == "u" and source in DTYPES else x)
        out = scattered(rng, np.ones(shape, to))
        copy(KERNELS, out, x)
        assert_same_values(out, np.broadcast_to(x, shape).astype(to), f"{source} to {to}")


@pytest.mark.parametrize("dtype", [np.dtype(np.int8), *DTYPES, np.dtype(np.int64)], ids=str)
def test_moves_keep_every_bit_and_stay_inside(dtype):
    rng = np.random.default_rng(SEED)
    for turn in range(100 * ROUNDS):
        fn.set_num_threads(1 if turn % 10 else 7)
        shape = some_shape(rng, 40_000 if turn % 10 else 400_000)
        source = broadcasting_to(rng, shape)
        bits = rng.integers(256, size=(*source, dtype.itemsize), dtype=np.uint8).view(dtype)[..., 0]
        x, padded = scattered(rng, bits), np.zeros([length + turn % 2 * 2 for length in shape], dtype)
        expected, inside = padded.copy(), (*[slice(1, -1) if turn % 2 else slice(None)] * len(shape), ...)
        expected[inside] = x
        copy(KERNELS, padded[inside], x)
        assert_same_bits(padded, expected, turn)


@pytest.mark.parametrize("wide", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("half", DTYPES[:2], ids=str)
def test_halves_round_to_nearest_even(half, wide):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    widened = np.empty(every.shape, wide)
    copy(KERNELS, widened, every)
    assert_same_values(widened, every.astype(wide))
    ties = widened[:-1] / 2 + widened[1:] / 2
    x = np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), [wide.type(65520)]])
    out = np.empty(x.shape, half)
    copy(KERNELS, out, x)
    assert_same_values(out, x.astype(half))


def test_what_only_numpy_can_do():
    x = np.arange(2**13, dtype=np.float32)
    unaligned = np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), 1)
    many = x.reshape((2,) * 13)
    for out, source in [
        (unaligned, x),
        (np.empty_like(x), unaligned),
        (np.empty(x.shape, ">f4"), x),
        (np.empty(x.shape, complex), x),
        (np.empty_like(many), many.T),
        (np.empty(x.shape, FLOAT16), x[None]),
        (np.empty(0), x[:0]),
        (np.empty_like(x), 3),
        (x, x[::-1]),
    ]:
        expected = out.copy()
        expected[...] = source
        copy(NOW, out, source)
        assert np.array_equal(out, expected)
    with pytest.raises(ValueError, match="broadcast"):
        copy(NOW, np.empty(5000), x)
    with pytest.raises(ValueError, match="read-only"):
        copy(NOW, np.broadcast_to(np.empty_like(x), x.shape), x)
