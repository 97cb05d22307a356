"""A PreparedConv2d holds under five times its weights, and gives the same bits whatever it has seen."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import oracles
import pytest
from arrays import assert_same_bits, assert_within, normal

import fastnorm as fn
from fastnorm import blas
from fastnorm.launch.conv.algorithms import winograd


def images(channels, sizes):
    """The last has a spike, whose tiles are summed directly."""
    inputs = [normal((1, channels, size, size)) for size in sizes]
    inputs[-1][0, :, 3, 3] = 1e9
    return inputs


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((256, 256, 3, 3), {}),
        ((64, 64, 3, 3), {}),
        ((100, 70, 3, 3), {"precision": "fast"}),
        ((64, 64, 5, 5), {}),
    ],
    ids=str,
)
def test_it_holds_under_five_times_its_weights(shape, options, gemm):
    weight, inputs = normal(shape), images(shape[1], (7, 16, 1, 60, 28, 7, 16))
    expected = [fn.PreparedConv2d(weight, padding=2, **options)(x) for x in inputs]
    tracemalloc.start()
    try:
        conv = fn.PreparedConv2d(weight, padding=2, **options)
        for x, result in zip(inputs, expected):
            for _ in range(6 if x.shape[2] < 20 else 2):  # small calls are then replayed
                assert_same_bits(conv(x), result)
                arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
                held = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
                assert weight.nbytes < held < 5 * weight.nbytes
    finally:
        tracemalloc.stop()


@pytest.fixture
def without_weights():
    """A convolution whose tiles of 4 have taken the place of its weights."""
    blas.select("native")
    weight, x = normal((128, 128, 3, 3)), normal((1, 128, 16, 16))
    conv = fn.PreparedConv2d(weight, padding=1)
    conv(x)
    assert not any(conv._filters.weight.strides)
    return conv, weight, x


def test_tiles_of_4_are_made_once(without_weights, monkeypatch):
    conv, weight, x = without_weights
    monkeypatch.setattr(winograd, "panels", None)
    exact = oracles.conv2d(x, weight, padding=1)
    assert_within(conv(x), exact, 2e-5 * np.abs(exact).max())


def test_the_weights_come_back_for_all_that_reads_them(without_weights):
    conv, weight, x = without_weights
    assert_same_bits(conv.__getstate__()["weight"], weight)
    assert_same_bits(pickle.loads(pickle.dumps(conv))(x), conv(x))
    assert_same_bits(conv(fn.Tensor(x)).numpy(), conv(x))
    assert_same_bits(fn.compile(conv)(x), fn.compile(lambda x: fn.conv2d(x, weight, padding=1))(x))
    first, second = (fn.Tensor(x, requires_grad=True) for _ in range(2))
    conv(first).sum().backward()
    fn.conv2d(second, weight, padding=1).sum().backward()
    assert_same_bits(np.asarray(first.grad), np.asarray(second.grad))
    assert_same_bits(conv(x.astype(float)), fn.conv2d(x.astype(float), weight, padding=1))


def test_threads_may_ask_for_different_forms(without_weights):
    conv, weight, _ = without_weights
    inputs = images(128, (7, 7, 7, 1, 1, 16, 16, 16, 16))
    expected = [fn.PreparedConv2d(weight, padding=1)(x) for x in inputs]
    with ThreadPoolExecutor(3) as pool:
        for found, result in zip(pool.map(conv, inputs * 4), expected * 4):
            assert_same_bits(found, result)
