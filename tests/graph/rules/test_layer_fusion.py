"""What products and convolutions take in: padding, mobile activations, and layers beside them."""

import numpy as np
import oracles
import pytest
from arrays import assert_within, channels_last, each_layout, normal
from onnx_files import model_of
from plans import checked_plan, steps

import fastnorm as fn

FILTERS = normal((24, 20, 3, 3)) / 9


@each_layout
@pytest.mark.parametrize("widths", [((0, 1), (0, 1)), ((2, 0), (0, 0)), ((0, 0), (5, 1))], ids=str)
def test_zeros_around_an_image_are_the_convolutions_padding(layout, widths):
    def padded(x, fill=0):
        return fn.conv2d(
            np.pad(x, [(0, 0), (0, 0), *widths], constant_values=fill), FILTERS, stride=2, padding=1
        )

    x = layout(normal((2, 20, 9, 12)))
    assert steps(checked_plan(padded, x)) == ["conv2d"]
    assert "concatenate" in steps(checked_plan(lambda x: padded(x, 1), x))


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(("rank", "groups"), [(1, 1), (3, 1), (3, 4)])
def test_zeros_around_a_signal_or_a_volume_are_padding_too(rank, groups, channel_axis):
    widths, filters = [(0, 0), *[(0, 1), (4, 0), (1, 2)][:rank]], normal((4, 4 // groups, *[3] * rank))
    widths.insert(channel_axis % (rank + 2), (0, 0))
    convolve, x = getattr(fn, f"conv{rank}d"), np.moveaxis(normal((2, 4, *[5] * rank)), 1, channel_axis)
    text = checked_plan(
        lambda x: convolve(np.pad(x, widths), filters, groups=groups, channel_axis=channel_axis), x
    )
    assert steps(text) == [f"conv{rank}d"]


def test_zeros_among_the_channels_are_no_padding():
    text = checked_plan(
        lambda x: fn.conv2d(np.pad(x, [(0, 0), (1, 1), (0, 0), (0, 0)]), FILTERS), normal((1, 18, 5, 5))
    )
    assert steps(text) == ["concatenate", "conv2d"]


ACTIVATIONS = {
    "relu6": [lambda y: np.clip(y, 0, 6)],
    "hard_swish": [
        lambda y: y * np.clip(y + 3, 0, 6) / 6,
        lambda y: np.clip(y + 3, 0, 6) / 6 * y,
        lambda y: y * np.clip(y / 6 + 0.5, 0, 1),
    ],
    "then": [lambda y: np.clip(y, 0, 5), lambda y: y * np.clip(y + 2, 0, 6) / 6],
}
LAYERS = [
    lambda x: fn.conv2d(x, FILTERS, padding=1),
    lambda x: fn.conv2d(x, FILTERS[:, :, :1, :1] * 3),
    lambda x: fn.conv2d(x, FILTERS[:20, :1] * 4, groups=20),
    lambda x: x @ normal((12, 30)),
]


@each_layout
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_mobile_activations(layout, name):
    x = layout(4 * normal((1, 20, 9, 12)))
    for layer, activation in ((layer, spelling) for layer in LAYERS for spelling in ACTIVATIONS[name]):
        text = checked_plan(lambda x: activation(layer(x)), x, tolerance=2e-4)  # noqa: B023
        assert len(steps(text)) == 1 and name in text, text


def test_layers_with_one_input_are_one_product():
    weights, bias = [normal((40, width)) / 6 for width in (24, 7, 33)], normal((7,))
    text = checked_plan(lambda x: (x @ weights[0], x @ weights[1] + bias, x @ weights[2]), normal((2, 9, 40)))
    assert steps(text).count("linear") == 1


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("plane", [(1, 1), (9, 12)], ids=str)
def test_a_wide_1x1_convolution_with_all_that_follows_it(stride, plane):
    weight, bias, gain = normal((130, 100, 1, 1)) / 10, normal((130,)), normal((130, 1, 1), seed="gain")
    x = channels_last(normal((2, 100, *plane)))
    residual = channels_last(normal((2, 130, *(-(-length // stride) for length in plane))))
    compiled = fn.compile(lambda x, r: np.maximum(fn.conv2d(x, weight, bias, stride=stride) + r, 0) * gain)
    exact = np.maximum(oracles.conv2d(x, weight, bias, stride=stride) + residual, 0) * gain
    assert_within(compiled(x, residual), exact, 2e-5)
    assert steps(compiled.explain(x, residual)) == ["conv2d"]


@each_layout
@pytest.mark.parametrize(
    "options", [{"scale": 2}, {"size": (7, 300), "mode": "nearest"}, {"scale": 1}], ids=str
)
def test_arithmetic_follows_a_resize(layout, options):
    x = layout(normal((2, 20, 9, 12)))
    residual = layout(normal(fn.resize(x, **options).shape))
    assert steps(checked_plan(lambda x, skip: fn.resize(x, **options) * 2 + skip, x, residual)) == ["resize"]


def test_a_transposed_convolution_takes_in_a_bias_and_a_norm():
    weight, numbers = normal((20, 6, 2, 2)), abs(normal((5, 6))) + np.float32(0.5)
    body = """
        a = ConvTranspose<strides=[2, 2]>(x, w)  b = Add(a, shift)
        c = BatchNormalization<epsilon=0.0>(b, gain, bias, mean, var)  y = Relu(c)
    """
    named = dict(zip(("gain", "bias", "mean", "var"), numbers), shift=numbers[4, :, None, None])
    proto = model_of("(float[n, 20, 3, 4] x) => (float y)", body, w=weight, **named)
    model, x = fn.onnx.load(proto.SerializeToString()), normal((2, 20, 3, 4))
    gain, bias, mean, var, shift = numbers.astype(float)[..., None, None]
    spread = np.einsum("nchw,coij->nohiwj", x.astype(float), weight).reshape(2, 6, 6, 8)
    assert_within(model(x), np.maximum((spread + shift - mean) / np.sqrt(var) * gain + bias, 0), 2e-5)
    assert steps(model.explain({"x": x})) == ["conv_transpose2d"]


@each_layout
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1, 20, 1, 7), {"padding": (0, 3)}),
        ((3, 20, 5, 5), {"padding": (1, 4), "dilation": (1, 2), "stride": (2, 1)}),
        ((4, 20, 2, 6), {"padding": "same"}),
    ],
    ids=str,
)
def test_a_wide_filter_with_few_outputs_is_split_into_its_columns(layout, shape, options):
    x, filters, bias = layout(normal((2, 20, 9, 12))), normal(shape) / 20, normal(shape[:1])

    def layer(x):
        return fn.conv2d(x, filters, bias, **options)

    assert f"const{[shape[0] * shape[3], 20, shape[2], 1]}" in checked_plan(layer, x)
    assert_within(fn.compile(layer)(x), oracles.conv2d(x, filters, bias, **options), 1e-5)
