"""Convolution into a few channels, whose lanes run across the input's channels."""

from dataclasses import replace

import oracles
import pytest
from arrays import FLOAT32, LAYOUTS, assert_same_bits, assert_within, each_dtype, normal
from cases import Case, each_isa

import fastnorm as fn
from fastnorm.launch.conv import algorithms
from fastnorm.launch.conv.problem import always_pays

last = LAYOUTS["last"]


@pytest.fixture(autouse=True)
def _always(monkeypatch):
    monkeypatch.setattr(algorithms, "ALGORITHMS", [replace(algorithms.FEW_OUTPUTS, cost=always_pays)])


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((2, 32, 5, 41), {"outputs": 3, "padding": 1}),
        ((1, 21, 3, 300), {"outputs": 1, "kernel": (1, 1), "activation": "silu"}),
        ((1, 37, 9, 70), {"outputs": 4, "kernel": (2, 5), "stride": (2, 3), "padding": (3, 20)}),
        ((1, 3, 9, 30), {"outputs": 2, "dilation": (3, 2), "padding": "same"}),
        ((3, 16, 1, 1), {"outputs": 2, "padding": 1}),
    ],
    ids=str,
)
@each_dtype
def test_geometries_between_guards(shape, options, dtype):
    Case("conv2d", **options).check_guarded(last(normal(shape, dtype)))


def test_a_residual_and_a_planar_result():
    x, weight, residual = last(normal((2, 20, 4, 37))), normal((3, 20, 3, 3)), normal((2, 3, 4, 37))
    exact = (oracles.conv2d(x, weight, padding=1) + residual).clip(0)
    conv = fn.PreparedConv2d(weight, padding=1, activation="relu")
    for name in each_isa():
        for layout in LAYOUTS.values():
            out = layout(residual.copy())
            assert_within(conv(x, residual=out, out=out), exact, 2e-6 * exact.max(), name)


def test_a_volume():
    x, weight = normal((2, 4, 5, 20, 18), FLOAT32).transpose(0, 4, 1, 2, 3), normal((2, 18, 3, 2, 3))
    exact = fn.conv3d(x.astype(float, "C"), weight, stride=(2, 1, 1), padding=1)
    assert_within(fn.conv3d(x, weight, stride=(2, 1, 1), padding=1), exact, 2e-6 * abs(exact).max())


def test_the_same_bits_on_any_number_of_threads():
    x, weight = last(normal((1, 32, 40, 300))), normal((3, 32, 3, 3))
    fn.set_num_threads(1)
    alone = fn.conv2d(x, weight, padding=1)
    fn.set_num_threads(7)
    assert_same_bits(fn.conv2d(x, weight, padding=1), alone)
