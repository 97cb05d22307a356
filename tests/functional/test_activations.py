"""Fused activations, in every function that takes them and over the whole range of values."""

import numpy as np
import oracles
import pytest
from arrays import FLOAT32, FLOAT64, assert_within, bound_for, each_dtype, each_layout, normal
from cases import EVERYTHING, Case, each, each_isa

import fastnorm as fn

each_activation = pytest.mark.parametrize("activation", ["relu", "leaky_relu", "silu", "gelu", "sigmoid"])
FUSING = [*(case for case in EVERYTHING if case.takes_activation), Case("conv2d", padding=1, groups=6)]


@each(FUSING)
@each_activation
@each_layout
def test_every_function_fuses_it(case, activation, layout):
    case.check(layout(normal((2, 6, 7, 9))), activation=activation)


@each(FUSING)
@pytest.mark.parametrize("slope", [0, 0.2, -0.5, 2])
def test_negative_slope(case, slope):
    case.check(normal((2, 6, 7, 9)), activation="leaky_relu", negative_slope=slope)


@each_activation
@each_dtype
def test_the_whole_range(activation, dtype):
    powers = 10.0 ** np.arange(-40, 4.5 if dtype == "float16" else 38, 0.5)
    special = [0, np.inf, -np.inf, np.nan]
    x = np.concatenate([np.linspace(-120, 120, 9601), powers, -powers, special]).astype(dtype)[None, None]
    exact = oracles.activate(x, activation)
    for name in each_isa():
        output = fn.channel_norm(x, [0], [1], [1], [0], activation=activation)
        assert_within(output, exact, bound_for(exact, dtype), name)


@pytest.mark.parametrize("activation", ["silu", "gelu", "sigmoid"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(FLOAT32, 2e-5), (FLOAT64, 1e-12)], ids=str)
def test_small_results_keep_their_relative_accuracy(activation, dtype, tolerance):
    x = np.linspace(-10, 0, 1001, dtype=dtype)[None, None]
    exact = oracles.activate(x, activation)
    for name in each_isa():
        output = fn.channel_norm(x, [0], [1], [1], [0], activation=activation)
        assert_within(output, exact, tolerance * np.abs(exact), name)
