"""Winograd convolution, with each tile size and each GEMM back end."""

import itertools

import numpy as np
import oracles
import pytest
from arrays import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, assert_within, each_layout, normal
from cases import Case, each_isa

import fastnorm as fn
from fastnorm.launch.conv import winograd_costs

CASE = Case("conv2d", algorithm="winograd", padding=1)


@pytest.fixture(params=[2, 4, 6], ids="F{}".format)
def tile(request, monkeypatch):
    monkeypatch.setattr(winograd_costs, "choose_tile", lambda *_: request.param)
    return request.param


@pytest.mark.parametrize(("channels", "size"), [(3, (1, 1)), (3, (5, 7)), (16, (89, 97))], ids=str)
@each_layout
def test_small_weights_against_a_direct_sum(gemm, channels, size, layout):
    rng = np.random.default_rng(0)
    x = layout(rng.uniform(-1, 1, (2, channels, *size)).astype(FLOAT32))
    weight = rng.uniform(-0.1, 0.1, (5, channels, 3, 3)).astype(FLOAT32)
    exact = oracles.conv2d(x, weight, padding=1)
    for name in each_isa():
        output = fn.conv2d(x, weight, padding=1, algorithm="winograd")
        assert_within(output, exact, 3e-5 + 3e-5 * np.abs(exact), name)


@each_layout
def test_every_height_and_width(tile, layout):
    for size in itertools.product(range(1, 20), repeat=2):
        CASE.but(outputs=5).check_guarded(layout(normal((1, 3, *size))))


# Between them: several strips in a row, blocks that span images, and channel counts either side of a
# vector, a chunk of outputs and a partial sum.
@pytest.mark.parametrize(
    ("shape", "outputs"),
    [
        ((1, 17, 7, 211), 15),
        ((5, 32, 13, 14), 33),
        ((1, 64, 56, 56), 64),
        ((1, 256, 9, 9), 135),
        ((1, 515, 14, 14), 70),
    ],
    ids=str,
)
def test_the_error_bound_on_unit_normal_data(tile, gemm, shape, outputs):
    x, weight = normal(shape), normal((outputs, shape[1], 3, 3))
    exact = oracles.conv2d(x, weight, padding=1)
    for name, layout in ((name, layout) for name in each_isa() for layout in LAYOUTS.values()):
        output = fn.conv2d(layout(x), weight, padding=1, algorithm="winograd")
        assert_within(output, exact, 2e-5 * np.abs(exact).max(), name)


@pytest.mark.parametrize("padding", [0, (0, 1), (2, 0), 9, "same", "valid"], ids=str)
@each_layout
def test_any_padding(tile, padding, layout):
    CASE.but(padding=padding).check_guarded(layout(normal((2, 5, 9, 14))))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@each_layout
def test_bias_residual_and_activation_are_fused(tile, gemm, dtype, layout):
    case, x = CASE.but(activation="gelu"), layout(normal((2, 19, 13, 22), dtype))
    arguments, residual = case.arguments(x), normal(x.shape, dtype, "residual")
    verify = case.expect(arguments | {"residual": residual})
    conv = fn.PreparedConv2d(arguments["weight"], arguments["bias"], **case.options)
    for _ in each_isa():
        verify([conv(x, residual=residual)])


def test_the_tiles_are_different_algorithms(monkeypatch):
    """Otherwise the tests above would be checking one of them three times."""
    x = normal((1, 16, 24, 24))
    results = {CASE(x, algorithm="direct").tobytes()}
    for size in (2, 4, 6):
        monkeypatch.setattr(winograd_costs, "choose_tile", lambda *_, size=size: size)
        results.add(CASE(x).tobytes())
    assert len(results) == 4


@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [((7, 7), 2, 3), ((5, 5), 1, 2), ((2, 2), 1, 0), ((2, 3), (2, 1), 9), ((11, 4), (4, 3), (2, 0))],
    ids=str,
)
@each_layout
def test_windows_that_are_split_into_parts(monkeypatch, gemm, kernel, stride, padding, layout):
    monkeypatch.setattr(winograd_costs, "split_cost", lambda *_: 0)
    case = Case("conv2d", kernel=kernel, stride=stride, padding=padding, outputs=21, activation="relu")
    for shape in ((2, 3, 19, 141), (1, 32, 12, 29), (1, 1, 11, 40)):
        case.check_guarded(layout(normal(shape)))


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
@each_layout
def test_split_windows_on_halves(monkeypatch, dtype, layout):
    monkeypatch.setattr(winograd_costs, "split_cost", lambda *_: 0)
    for shape in ((1, 3, 15, 75), (1, 16, 9, 40)):
        Case("conv2d", kernel=(7, 7), stride=2, padding=3).check_guarded(layout(normal(shape, dtype)))


@pytest.mark.parametrize(("channels", "size", "stride"), [(3, 7, 2), (32, 5, 1), (16, 9, 1), (48, 5, 2)])
def test_large_windows_are_split_within_the_error_bound(channels, size, stride):
    x, weight = normal((1, channels, 72, 72)), normal((64, channels, size, size))
    options = {"stride": stride, "padding": size // 2}
    exact, found = oracles.conv2d(x, weight, **options), fn.conv2d(x, weight, **options)
    assert_within(found, exact, 5e-6 * np.abs(exact).max())
    assert not np.array_equal(found, fn.conv2d(x, weight, precision="high", **options))
