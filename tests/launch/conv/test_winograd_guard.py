"""Winograd's outputs and gradients depend on their own windows alone."""

import pickle
from functools import partial

import hard_data
import numpy as np
import onnx_files
import oracles
import pytest
import window_oracles
from arrays import BFLOAT16, FLOAT16, FLOAT32, assert_same_bits, assert_within, each_layout
from cases import each_isa
from fresh_data import fresh_normal, fresh_rng
from hard_data import MARKS, assert_as_right_as_float32

import fastnorm as fn
from fastnorm.launch.conv import filter_gradient, winograd_costs, winograd_guard

# Times a plain sum's bound. On even data Winograd's method is about as accurate; the rest is for outliers.
SLACK = 30
# On any data, docs/accuracy.rst promises 1e-4.
PROMISED_SLACK = 100
each_mark = pytest.mark.parametrize("mark", [*MARKS, 5e6])
eager_and_compiled = pytest.mark.parametrize(
    "wrap", [lambda function: function, fn.compile], ids=["eager", "compiled"]
)


@pytest.fixture(params=[2, 4, 6], ids="F{}".format)
def tile(request, monkeypatch):
    monkeypatch.setattr(winograd_costs, "choose_tile", lambda *_: request.param)
    monkeypatch.setattr(winograd_costs, "relative_cost", lambda *_: 0)
    return request.param


@pytest.fixture
def fallbacks(monkeypatch):
    calls, prepare = [], winograd_guard._prepare_fallback
    monkeypatch.setattr(
        winograd_guard, "_prepare_fallback", lambda *given: calls.append(1) or prepare(*given)
    )
    return calls


def near_one(shape):
    return 1 + fresh_normal(shape) / 10


def trained(shape):
    return fresh_normal(shape, seed="weight") / np.float32(np.prod(shape[1:]) ** 0.5)


def conv3d(x, weight, padding):
    return window_oracles.conv(x, weight, None, (1, 1, 1), (padding,) * 3, (1, 1, 1), 1)


def conv_transpose2d(x, weight, padding, stride=1):
    return window_oracles.conv_transpose(x, weight, None, (stride,) * 2, (padding,) * 2, (1, 1), 1, (0, 0))


def check(found, x, weight, label="", oracle=oracles.conv2d, slack=SLACK, **options):
    assert_as_right_as_float32(found, partial(oracle, **options), x, weight, slack=slack, label=label)


@each_mark
@each_layout
def test_a_mark_anywhere_in_a_tile_moves_only_the_outputs_that_read_it(tile, gemm, mark, layout):
    x, weight = layout(near_one((tile * tile, 19, 17, 20))), trained((21, 19, 3, 3))
    for image, (y, column) in enumerate(np.ndindex(tile, tile)):
        x[image, image % 19, 6 + y, 6 + column] = mark
    for name in each_isa():
        check(fn.conv2d(x, weight, padding=1), x, weight, name, padding=1)


def test_an_outlier_of_any_size_stays_within_the_bound(tile):
    rng, weight = fresh_rng(0), trained((32, 32, 3, 3))
    x = near_one((300, 32, 8, 8))
    for image, size in enumerate(np.logspace(0, 4, len(x))):
        x[image, slice(None) if image % 2 else 3, rng.integers(8), rng.integers(8)] *= size
    check(fn.conv2d(x, weight), x, weight)


@pytest.mark.parametrize("kind", hard_data.WEIGHTS)
@pytest.mark.parametrize("data", hard_data.INPUTS)
def test_users_data_and_filters(tile, data, kind):
    rng = fresh_rng(tile)
    pair = hard_data.inputs(rng, (2, 16, 19, 25), 1, data), hard_data.weights(rng, (24, 16, 3, 3), kind)
    for x, weight in (pair, hard_data.in_unlike_units(rng, *pair)):
        check(fn.conv2d(x, weight, padding=1), x, weight, slack=PROMISED_SLACK, padding=1)


def test_a_loud_channel_with_small_weights_hides_no_mark_in_another(tile):
    x, weight = near_one((1, 32, 24, 24)), trained((32, 32, 3, 3))
    x[:, 0], weight[:, 0], x[:, 1], weight[:, 1] = 1.7e9, 0, x[:, 1] * 1e6, weight[:, 1] / 1e6
    x[0, 5, 11, 12] = -9999
    check(fn.conv2d(x, weight), x, weight)


@pytest.mark.parametrize("loudness", [1e4, 1e6])
@pytest.mark.parametrize("weight_scale", [0, 1e-6])
@each_layout
@eager_and_compiled
def test_a_loud_channel_that_some_outputs_ignore_hides_no_mark(tile, loudness, weight_scale, layout, wrap):
    x, weight = near_one((4, 37, 24, 24)), trained((29, 37, 3, 3))
    x[:, 20] *= loudness
    weight[3::12, 20] *= weight_scale
    for image in range(len(x)):
        x[image, 5, 11 + image, 12] = 3 * loudness
    check(wrap(lambda x, weight: fn.conv2d(x, weight))(layout(x), weight), x, weight)


@each_layout
def test_dead_and_partly_read_channels_need_no_fallback(tile, fallbacks, layout):
    x, weight = fresh_normal((2, 37, 29, 40)), trained((29, 37, 3, 3))
    weight[:, :3], weight[:2], weight[7, 9] = 0, weight[:2] * 1e-8, 0
    weight[:2, 10:] = 0
    check(fn.conv2d(layout(x), weight, padding=1)[:, 2:], x, weight[2:], padding=1)
    assert not fallbacks


@eager_and_compiled
def test_integer_filters_are_exact(wrap):
    rng = fresh_rng(0)
    x, weight = (
        rng.integers(256, size=(1, 32, 40, 40)).astype(FLOAT32),
        hard_data.weights(rng, (32, 32, 3, 3), "integers"),
    )
    exact = oracles.conv2d(x, weight).astype(FLOAT32)
    assert_same_bits(wrap(lambda x: fn.conv2d(x, weight))(x), exact)
    assert_same_bits(wrap(lambda x, weight: fn.conv2d(x, weight))(x, weight), exact)


@pytest.mark.parametrize(
    "options",
    [{"padding": 2}, {"padding": (7, 4)}, {"dilation": 2, "padding": 2}, {"dilation": 5, "padding": 3}],
    ids=str,
)
@pytest.mark.parametrize("data", ["normal", "marks", "no data in a region", "HDR"])
@each_layout
def test_padding_and_dilation(tile, options, data, layout):
    x, weight = (
        layout(hard_data.inputs(fresh_rng(1), (2, 9, 23, 90), 1, data)),
        trained((70, 9, 3, 3)),
    )
    # An output in a corner may have a ninth of its neighbours' terms.
    check(fn.conv2d(x, weight, **options), x, weight, slack=3 * SLACK, **options)


@pytest.mark.parametrize("size", [(9, 30, 33), (4, 5, 6)], ids=str)
@pytest.mark.parametrize("data", ["marks", "masked"])
@pytest.mark.parametrize("in_depth", [False, True])
@each_layout
def test_volumes(monkeypatch, tile, size, data, in_depth, layout):
    monkeypatch.setattr(winograd_costs, "depth_pays", lambda *_: in_depth)
    x, weight = (
        layout(hard_data.inputs(fresh_rng(2), (2, 5, *size), 1, data)),
        trained((18, 5, 3, 3, 3)),
    )
    check(fn.conv3d(x, weight, padding=1), x, weight, oracle=conv3d, padding=1)


@each_mark
@pytest.mark.parametrize(
    ("channels", "outputs", "size", "stride", "padding"),
    [(32, 32, 4, 2, 1), (32, 3, 4, 2, 1), (16, 2, 3, 1, 1), (24, 4, 5, 3, 1)],
)
@eager_and_compiled
def test_transposed_convolutions(mark, channels, outputs, size, stride, padding, wrap):
    x, weight = near_one((1, channels, 28, 28)), trained((channels, outputs, size, size))
    x[0, 3, 13, 14] = x[0, 0, 20, 7] = mark
    options = {"stride": stride, "padding": padding}
    found = wrap(lambda x: fn.conv_transpose2d(x, weight, **options))(x)
    check(found, x, weight, oracle=conv_transpose2d, **options)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("dilation", [1, 2])
@each_layout
def test_fallback_tiles_get_their_bias_residual_and_epilogue_once(tile, dtype, dilation, layout):
    x, weight, bias = (
        layout(near_one((2, 32, 20, 31)).astype(dtype)),
        trained((32, 32, 3, 3)),
        fresh_normal((32,)),
    )
    x[1, 4, 9, 9], options = np.nan, {"padding": dilation, "dilation": dilation}
    block = fn.compile(lambda x: np.maximum(fn.conv2d(x, weight, bias, **options) + x * 2, 0) * x + 1)
    wide = x.astype(float)
    exact = np.maximum(oracles.conv2d(wide, weight, bias, **options) + wide * 2, 0) * wide + 1
    assert_within(block(x), exact, 1e-4 if dtype == FLOAT32 else 0.1)


def test_a_result_may_overwrite_the_weights_that_the_fallback_reads(tile):
    x, memory = near_one((1, 16, 14, 14)), trained((16, 16, 3, 3))
    x[0, 0, 7, 7], weight = 65535, memory.copy()
    check(fn.conv2d(x, memory, out=memory.reshape(1, 16, 12, 12)), x, weight)


@pytest.mark.parametrize("shape", [(1, 40, 9, 9), (2, 40, 50, 70)], ids=str)
def test_the_same_bits_on_any_number_of_threads(tile, shape):
    x, weight = hard_data.inputs(fresh_rng(3), shape, 1, "HDR"), trained((130, 40, 3, 3))
    fn.set_num_threads(1)
    check(expected := fn.conv2d(x, weight, padding=1), x, weight, padding=1)
    for threads in (2, 7, 64):
        fn.set_num_threads(threads)
        assert_same_bits(fn.conv2d(x, weight, padding=1), expected, threads)


@each_layout
def test_ordinary_images_need_no_fallback(tile, fallbacks, layout):
    weight, x = trained((32, 32, 3, 3)), fresh_normal((2, 32, 29, 75))
    for image in (x, np.maximum(x, 0), x * 1e-20, x * 1e5, x * 0):
        fn.conv2d(layout(image), weight, padding=1)
    assert not fallbacks
    fn.conv2d(layout(np.where(x > 4, np.nan, x)), weight, padding=1)
    assert fallbacks


@pytest.mark.parametrize("precision", ["default", "fast"])
def test_a_model_that_has_dropped_its_weights_can_fall_back(fallbacks, precision):
    x, weight = near_one((1, 192, 16, 16)), trained((192, 192, 3, 3))
    source = onnx_files.model_of("(float[1,192,h,w] x) => (float[] y)", "y = Conv(x, w)", w=weight)
    model = fn.onnx.load(source, precision=precision)
    model(x)
    x[0, 7, 8, 8], slack = -9999, SLACK if precision == "default" else 1000
    for run in (model, model, pickle.loads(pickle.dumps(model))):
        assert_as_right_as_float32(run(x), oracles.conv2d, x, weight, slack=slack)
    assert len(fallbacks) == 2


def gradients(x, weight, grad):
    x, weight = fn.Tensor(x, requires_grad=True), fn.Tensor(weight, requires_grad=True)
    fn.conv2d(x, weight, padding=1).backward(grad)
    return x.grad.numpy(), weight.grad.numpy()


def filters_oracle(x, grad):
    return oracles.conv2d(x.swapaxes(0, 1), grad.swapaxes(0, 1), padding=1).swapaxes(0, 1)


@pytest.mark.parametrize("data", hard_data.INPUTS)
@pytest.mark.parametrize("gradient", hard_data.INPUTS)
def test_gradients_on_users_data(data, gradient):
    rng, weight = fresh_rng(4), trained((24, 32, 3, 3))
    x, grad = (
        hard_data.inputs(rng, (2, 32, 26, 24), 1, data),
        hard_data.inputs(rng, (2, 24, 26, 24), 1, gradient),
    )
    of_x, of_weight = gradients(x, weight, grad)
    oracle, sizes = partial(conv_transpose2d, padding=1), (grad, hard_data.mixed_taps(weight))
    assert_as_right_as_float32(of_x, oracle, grad, weight, slack=PROMISED_SLACK, sizes=sizes)
    hard_data.assert_filters_gradient(of_weight, filters_oracle, x, grad)


@pytest.mark.parametrize("mark", [-9999.0, 65535.0, 1e30, -3.4e38])
@pytest.mark.parametrize("channels", [slice(5, 6), slice(None)], ids=["one", "all"])
def test_a_mark_whose_outputs_the_loss_masks_does_not_reach_the_filters_gradient(mark, channels):
    x, grad = near_one((1, 32, 24, 24)), fresh_normal((1, 32, 24, 24), seed="gradient")
    x[0, channels, 9, 10], grad[..., 8:11, 9:12] = mark, 0
    found = gradients(x, trained((32, 32, 3, 3)), grad)[1]
    assert_as_right_as_float32(found, filters_oracle, x, grad, slack=3)


@pytest.mark.parametrize("mark", [-9999.0, 1e6, 1e15])
def test_marks_among_inputs_and_gradients_that_share_a_tile_but_no_window(mark):
    x, grad = near_one((1, 32, 24, 24)), fresh_normal((1, 32, 24, 24), seed="gradient")
    x[0, 5, 8, 8], grad[0, 7, 10, 11] = mark, mark
    found = gradients(x, trained((32, 32, 3, 3)), grad)[1]
    hard_data.assert_filters_gradient(found, filters_oracle, x, grad)


def test_ordinary_gradients_need_no_direct_sums(monkeypatch):
    monkeypatch.setattr(filter_gradient, "_direct", None)
    x, grad = np.maximum(fresh_normal((4, 32, 24, 24)), 0), fresh_normal((4, 48, 24, 24), seed="gradient")
    found = gradients(x, trained((48, 32, 3, 3)), grad * (grad > 0))[1]
    assert_as_right_as_float32(found, filters_oracle, x, grad * (grad > 0), slack=3)
