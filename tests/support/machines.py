"""Arrays of every element type and layout, for the tests of the elementwise module."""

import os

import numpy as np
import pytest
from arrays import DTYPES, assert_same_bits

from fastnorm.launch.matmul import integer_weights
from fastnorm.runtime import isa

INTEGERS = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
ELEMENT_TYPES = (np.dtype(bool), *INTEGERS, *DTYPES)
SEED, ROUNDS = (
    int(os.environ.get("FASTNORM_TEST_SEED", "0")),
    int(os.environ.get("FASTNORM_TEST_ROUNDS", "1")),
)
SPECIAL = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 1.5, 2.5, 2, -2, 3, -3, 1e-40, 1e-7, 3e38]


@pytest.fixture(params=isa.AVAILABLE)
def each_isa(request):
    isa.select(request.param)


@pytest.fixture(params=[*isa.AVAILABLE, *isa.EXTENSIONS])
def each_integer_isa(request):
    isa.select(isa.EXTENSIONS.get(request.param, request.param), request.param)


@pytest.fixture
def int16_on_any_cpu(monkeypatch):
    monkeypatch.setattr(integer_weights, "_int16_is_faster", lambda: True)


def values(rng, shape, dtype, special=False):
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        small = rng.integers(max(info.min, -9), 9, shape, dtype)
        large = rng.integers(info.min, info.max, shape, dtype, endpoint=True)
        ends = rng.choice(np.array([info.min, info.max], dtype), shape)
        return (
            np.choose(rng.integers(3, size=shape), [small, large, ends])[...]
            if special
            else np.asarray(small)
        )
    x = rng.standard_normal(shape) * 3
    with np.errstate(over="ignore"):
        return np.where(special & (rng.random(shape) < 0.3), rng.choice(SPECIAL, shape), x).astype(dtype)


def some_shape(rng, most=40_000):
    while True:
        shape = tuple(rng.choice([1, 2, 3, 7, 8, 24, 49, 64, 130, 256, 2500], rng.integers(5)).tolist())
        if np.prod(shape) <= most:
            return shape


def scattered(rng, x):
    """The same values in any order of axes, at times with gaps or backwards."""
    order = rng.permutation(x.ndim) if rng.random() < 0.5 else np.arange(x.ndim)
    steps = rng.choice([1, 2, -1], x.ndim, p=[0.86, 0.07, 0.07])
    room = np.array(x.shape, int) * abs(steps) + 3 * (rng.random(x.ndim) < 0.15)
    whole = np.zeros(room[order], x.dtype).transpose(np.argsort(order))
    view = whole[(*(slice(None, None, step) for step in steps), ...)][(*map(slice, x.shape), ...)]
    view[...] = x
    return view


def broadcasting_to(rng, shape):
    if rng.random() < 0.5:
        return shape
    return tuple(length if rng.random() < 0.5 else 1 for length in shape[rng.integers(len(shape) + 1) :])


def assert_same_values(actual, expected, label=""):
    """The same bits, but for those of a NaN."""
    if expected.dtype in DTYPES:
        actual, expected = (np.where(x != x, np.array(np.nan, x.dtype), x) for x in (actual, expected))
    assert_same_bits(actual, expected, label)
