"""Winograd convolution, with each tile size and each GEMM back end."""

import itertools

import numpy as np
import onnx_files
import oracles
import pytest
import window_oracles
from arrays import BFLOAT16, FLOAT16, FLOAT32, LAYOUTS, assert_same_bits, assert_within, each_layout, normal
from cases import Case, each_isa

import fastnorm as fn
from fastnorm.launch.conv import winograd_costs
from fastnorm.launch.conv.filters import Filters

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


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16], ids=str)
@pytest.mark.parametrize(
    ("shape", "padding"), [((2, 5, 7, 9, 30), 1), ((1, 19, 3, 20, 8), 0), ((1, 8, 2, 15, 16), 3)]
)
@each_layout
def test_a_volumes_third_axis(monkeypatch, tile, gemm, dtype, shape, padding, layout):
    x, weight, bias = layout(normal(shape, dtype)), normal((70, shape[1], 3, 3, 3)), normal((70,))
    exact = window_oracles.conv(x, weight, bias, (1, 1, 1), (padding,) * 3, (1, 1, 1), 1)
    monkeypatch.setattr(winograd_costs, "relative_cost", lambda *_: 0)
    for name in each_isa():
        found = []
        for in_depth in (False, True):
            monkeypatch.setattr(winograd_costs, "depth_pays", lambda *_, pays=in_depth: pays)
            found.append(fn.conv3d(x, weight, bias, padding=padding))
            assert_within(found[-1], exact, (2e-5 if dtype == FLOAT32 else 1e-3) * abs(exact).max(), name)
        assert dtype != FLOAT32 or not np.array_equal(*found)


def test_a_plan_may_transform_its_filters_at_each_run(monkeypatch):
    x, weight = normal((1, 192, 20, 20)), normal((192, 192, 3, 3))
    source = onnx_files.model_of("(float[1,192,20,20] x) => (float[] y)", "y = Conv(x, w)", w=weight)
    expected = fn.onnx.load(source)(x)
    monkeypatch.setattr(winograd_costs, "remaking_pays", lambda *_: True)
    monkeypatch.setattr(Filters, "packed", None)
    model = fn.onnx.load(source)
    for _ in range(2):
        assert_same_bits(model(x), expected)
    assert_within(expected, exact := oracles.conv2d(x, weight), 2e-5 * abs(exact).max())
