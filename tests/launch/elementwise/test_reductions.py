"""Reductions, softmax, cumulative sums and gathers, against NumPy in float64."""

from functools import partial

import numpy as np
import oracles
import pytest
from arrays import DTYPES, FLOAT32, FLOAT64, assert_same_bits, assert_within, each_dtype, last_place
from machines import (
    ELEMENT_TYPES,
    INTEGERS,
    ROUNDS,
    SEED,
    broadcasting_to,
    each_isa,  # noqa: F401
    scattered,
    some_shape,
    values,
)

import fastnorm as fn
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise import reductions
from fastnorm.operators.base import sum_to_shape
from fastnorm.operators.options import GatherOptions
from fastnorm.operators.shapes import GATHER

pytestmark = [pytest.mark.usefixtures("each_isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def cases(count, dtypes=ELEMENT_TYPES, special=False):
    rng = np.random.default_rng(SEED)
    for turn in range(count * ROUNDS):
        shape, dtype = some_shape(rng, 30_000 if turn % 8 else 200_000) or (5,), dtypes[turn % len(dtypes)]
        x = scattered(
            rng,
            values(rng, shape if turn % 7 else broadcasting_to(rng, shape), dtype, special and turn % 3 == 0),
        )
        yield rng, np.broadcast_to(x, shape), rng.integers(len(shape)).item()


def on_1_and_7_threads(rng, like, write):
    out = scattered(rng, np.ones(like.shape, like.dtype))
    fn.set_num_threads(7)
    write(out)
    shared = out.copy()
    fn.set_num_threads(1)
    write(out)
    assert_same_bits(shared, out)
    return out


def bound(exact, dtype, magnitude):
    return (4e-15 if dtype == FLOAT64 else 6e-7) * magnitude + last_place(exact, dtype) + 1e-37


@pytest.mark.parametrize("name", ["sum", "mean", "var", "prod", "max", "min", "argmax", "argmin"])
def test_reductions(name):
    function = getattr(np, name)
    for rng, x, axis in cases(200, special=name[-3:] in ("max", "min")):
        axes = (axis,) if "arg" in name else tuple(np.flatnonzero(rng.random(x.ndim) < 0.6).tolist())
        if not reductions.can_reduce(name, x):
            assert x.dtype == np.uint64
            continue
        if name == "prod" and x.dtype in DTYPES:
            x = scattered(rng, np.exp(x.astype(float) / 100).astype(x.dtype))
        wide = x.astype(float) if x.dtype in DTYPES else x
        exact = np.asarray(function(wide, axis if "arg" in name else axes, keepdims=True))
        like = exact.astype(function(np.ones(1, x.dtype)).dtype)
        out = on_1_and_7_threads(rng, like, lambda out: reductions.reduce(NOW, name, x, axes, out))  # noqa: B023
        label = f"{x.dtype} {x.shape} {x.strides} over {axes}"
        if out.dtype not in DTYPES or name in ("max", "min"):
            np.testing.assert_array_equal(out.astype(exact.dtype), exact, label)
            continue
        terms = x.size // out.size
        magnitude = (
            function(abs(x.astype(float)), axes, keepdims=True)
            if name in ("sum", "mean")
            else abs(exact) + 1e-9
        )
        # NumPy's own sums drift in float64.
        slack = 1 + terms / 8 if out.dtype == FLOAT64 else 1
        # Equal terms all round the same way.
        slack *= (
            2
            if any(x.strides[reduced_axis] == 0 and x.shape[reduced_axis] > 16 for reduced_axis in axes)
            else 1
        )
        exact = np.where(np.isinf(like.astype(float)), like.astype(float), exact)
        assert_within(out, exact, bound(exact, out.dtype, magnitude * slack), label)


@pytest.mark.parametrize("shape", [(1 << 25, 1), (1 << 24, 3), (1 << 21, 16)])
def test_long_sums_do_not_stall(shape):
    x = np.broadcast_to(np.full(shape[1], 0.1, np.float32), shape)
    np.testing.assert_allclose(sum_to_shape(x, shape[1:]), shape[0] * float(x[0, 0]), rtol=1e-6)


@each_dtype
def test_a_gradient_is_summed_widely_across_the_memory_order(dtype):
    grad = np.ones((2, 64, 64, 8), dtype).transpose(0, 3, 1, 2)
    assert sum_to_shape(grad, (8, 1, 1)).ravel().tolist() == [8192] * 8


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_far_from_zero(axis):
    x = np.float32(1e6) + values(np.random.default_rng(SEED), (300, 300), FLOAT32)
    for data, ddof in ((x, 1), (np.full_like(x, 0.1), 0), (x, 300)):
        exact = data.astype(float).var(axis, ddof=ddof, keepdims=True)
        out = np.empty(exact.shape, FLOAT32)
        reductions.reduce(NOW, "var", data, (axis,), out, ddof)
        np.testing.assert_allclose(out, exact, rtol=1e-6)


def test_cumsum():
    for rng, x, axis in cases(150, ELEMENT_TYPES[1:]):
        out = on_1_and_7_threads(rng, x, lambda out: reductions.cumsum(NOW, x, axis, out))  # noqa: B023
        if x.dtype in DTYPES:
            exact = x.astype(float).cumsum(axis)
            assert_within(out, exact, bound(exact, x.dtype, abs(exact)))
        else:
            assert_same_bits(out, x.cumsum(axis, x.dtype))


def softmax(x, axis):
    shifted = x.astype(float) - x.astype(float).max(axis, keepdims=True)
    exact = np.exp(shifted) / np.exp(shifted).sum(axis, keepdims=True)
    slack = (
        2 + abs(np.nan_to_num(shifted)).clip(max=1e3) / 4 + (x.shape[axis] / 8 if x.dtype == FLOAT64 else 0)
    )
    return exact, bound(exact, x.dtype, exact * slack)


def test_softmax():
    for rng, x, axis in cases(150, DTYPES, True):
        out = on_1_and_7_threads(rng, x, lambda out: reductions.softmax(NOW, x, axis, out))  # noqa: B023
        expected = softmax(x, axis)
        assert_within(out, *expected)
        out[...] = x
        reductions.softmax(NOW, out, axis, out)
        assert_within(out, *expected)


def test_log_softmax():
    for rng, x, axis in cases(100, DTYPES, True):
        out = on_1_and_7_threads(rng, x, lambda out: reductions.softmax(NOW, x, axis, out, True))  # noqa: B023
        exact = oracles.log_softmax(x, axis)
        with np.errstate(over="ignore"):
            exact = np.where(np.isinf(exact.astype(x.dtype)), -np.inf, exact)
        assert_within(
            out, exact, bound(exact, x.dtype, 2 * abs(exact) + 2 + x.shape[axis] / 8 * (x.dtype == FLOAT64))
        )


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_log_softmax_keeps_small_terms_beside_the_peak(dtype, order):
    x = np.full((40, 70), -50, dtype, order)
    np.fill_diagonal(x, 0)
    x[1, 17], x[2, 3], x[3, 5], x[4, 5], x[5] = 0, 0, np.nan, np.inf, -np.inf
    peaks = np.diagonal(fn.log_softmax(x))
    np.testing.assert_allclose(peaks[:6], [-69 * np.exp(-50), *[-np.log(2)] * 2, *[np.nan] * 3], rtol=1e-6)


def test_softmax_of_arrays_that_no_kernel_views():
    x = values(np.random.default_rng(SEED), (2,) * 10, FLOAT32)
    assert_within(reductions.softmax_now(x, 3), *softmax(x, 3))
    assert_within(reductions.softmax_now(x[0, 0, 0].astype(">f4"), 6), *softmax(x[0, 0, 0], 6))


def test_gather():
    for rng, x, axis in cases(200):
        shape = some_shape(rng, max(100_000 // x[(0,) * (axis + 1)].size, 1))
        indices = []
        for length in x.shape[: axis + 1]:
            dtype = INTEGERS[rng.integers(8)]
            low, high = max(-length, np.iinfo(dtype).min), min(length - 1, np.iinfo(dtype).max)
            indices.append(scattered(rng, rng.integers(low, high, broadcasting_to(rng, shape), dtype, True)))
        expected = np.asarray(x[tuple(indices)])
        job = partial(GATHER.job, GatherOptions(), NOW, x, *indices)
        out = on_1_and_7_threads(rng, expected, lambda out, job=job: job(out=out))
        assert_same_bits(out, expected)


@pytest.mark.parametrize("index", [5, -6, 2**62, -(2**63)])
@pytest.mark.parametrize("shape", [(5,), (5, 40)])
def test_an_index_out_of_range(index, shape):
    indices = np.zeros(3000, np.int64)
    indices[2500] = index
    with pytest.raises(IndexError):
        GATHER.job(GatherOptions(), NOW, np.ones(shape), indices, out=np.empty((3000, *shape[1:])))
