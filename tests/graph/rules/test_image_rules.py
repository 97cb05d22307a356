"""What a plan makes of the blocks of vision models: pyramids, dense blocks, groups and great dilations."""

import numpy as np
import oracles
import pytest
from arrays import assert_within, channels_last, each_layout, normal
from plans import checked_plan, steps
from window_oracles import conv_transpose

import fastnorm as fn


def filters(outputs, channels, size=1):
    return normal((outputs, channels, size, size)) / np.float32(size * channels**0.5)


@each_layout
@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("skips", [0, 1, 2])
def test_channels_are_mixed_before_they_are_enlarged(layout, mode, skips):
    weight, bias = filters(24, 64 + 40 + 8 * skips), normal((24,))

    def head(small, pixel, skip, residual):
        a, b = (fn.resize(image, (10, 13), mode=mode) for image in (small, pixel))
        joined = np.concatenate([*[skip][:skips], a, b, *[-skip][: skips // 2]], 1)
        y = fn.conv2d(joined, weight, bias) + residual
        return np.where(y > 0, y, y * np.float32(0.2))

    shapes = (2, 64, 4, 5), (2, 40, 1, 1), (2, 8, 10, 13), (2, 24, 10, 13)
    arrays = [layout(normal(shape)) for shape in shapes]
    text = checked_plan(head, *arrays)
    assert "const[24, 64, 1, 1]" in text and steps(text).count("resize") == 1
    assert "const[24, 64, 1, 1]" not in fn.compile(head, precision="high").explain(*arrays)


def test_channels_are_not_mixed_before_a_resize_that_shrinks_or_is_shared():
    weight, x = filters(24, 64), normal((1, 64, 8, 8))
    for f in (
        lambda x: fn.conv2d(fn.resize(x, scale=0.5), weight),
        lambda x: (fn.conv2d(large := fn.resize(x, scale=2), weight), large),
    ):
        assert steps(checked_plan(f, x))[:2] == ["resize", "conv2d"]


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(("padding", "first"), [(0, "avg_pool2d"), (1, "conv2d")])
def test_channels_are_mixed_after_an_average_without_zeros(channel_axis, padding, first):
    weight, bias, x = filters(32, 64), normal((32,)), np.moveaxis(normal((2, 64, 9, 8)), 1, channel_axis)

    def transition(x):
        y = fn.conv2d(x, weight, bias, channel_axis=channel_axis)
        return fn.avg_pool2d(y, 2, padding=padding, channel_axis=channel_axis)

    assert steps(checked_plan(transition, x))[0] == first


def test_two_linear_layers_are_one_if_that_is_smaller():
    wide, back, bias, weight = normal((8, 40)) / 3, normal((40, 8)) / 6, normal((40,)), filters(20, 40)
    tokens, image = normal((2, 48, 8)), normal((2, 20, 6, 8))

    def decoded(x, residual, planes=lambda y: y.mT.reshape(2, 40, 6, 8)):
        return np.maximum(fn.conv2d(planes(x @ wide + bias), weight, bias[:20]) + residual, 0)

    assert "conv2d" not in steps(checked_plan(decoded, tokens, image))
    # Here the channels are not the first layer's outputs, and then the pixels are in another order.
    for planes in (lambda y: y.reshape(2, 40, 6, 8), lambda y: y.reshape(2, 8, 6, 40).transpose(0, 3, 2, 1)):
        assert "conv2d" in steps(checked_plan(lambda x, r: decoded(x, r, planes), tokens, image))  # noqa: B023
    assert steps(checked_plan(lambda x: (x @ wide + bias) @ back, tokens)) == ["linear"]
    assert steps(checked_plan(lambda x: x @ back @ wide, normal((96, 40)))) == ["linear"] * 2


@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(("middle", "activation", "count"), [(40, None, 1), (8, None, 2), (40, "relu", 2)])
def test_two_pointwise_convolutions_are_one_if_that_is_smaller(channel_axis, middle, activation, count):
    first, bias, second = filters(middle, 32), normal((middle,)), filters(24, middle)

    def neck(x, residual):
        y = fn.conv2d(x, first, bias, activation=activation, channel_axis=channel_axis)
        return np.maximum(fn.conv2d(y, second, channel_axis=channel_axis) + residual, 0)

    arrays = [np.moveaxis(normal((2, channels, 6, 8)), 1, channel_axis) for channels in (32, 24)]
    assert steps(checked_plan(neck, *arrays)).count("conv2d") == count


def parts_joined(text):
    return [line.split("->")[0].count("%") for line in text.splitlines() if line.startswith("concatenate")]


def placed(text):
    """The steps that compute their results in a concatenation."""
    return [line.split()[0] for line in text.splitlines() if "written into" in line]


@each_layout
def test_a_dense_block_grows_in_one_buffer(layout):
    numbers = abs(normal((4, 64))) + np.float32(0.5)

    def block(x):
        parts = [fn.conv2d(x, filters(16, 5))]
        for width in (16, 32, 48):
            y = fn.batch_norm(np.concatenate(parts, 1), *numbers[:, :width], activation="relu")
            parts.append(fn.conv2d(y, filters(16, width, 3), padding=1))
        return fn.conv2d(np.concatenate(parts, 1), filters(8, 64))

    text = checked_plan(block, layout(normal((2, 5, 7, 9))))
    assert (
        placed(text) == ["conv2d"] * 4 and parts_joined(text) == [2] * 3 and "batch_norm" not in steps(text)
    )


@pytest.mark.parametrize(
    ("cuts", "parts"), [((0, 16, 16, 32), 2), ((2, 9, 9, 20), 2), ((0, 9, 10, 32), 3), ((16, 32, 0, 16), 3)]
)
def test_neighbouring_pieces_are_joined_as_one(cuts, parts):
    def block(x):
        y = fn.conv2d(x, filters(32, 5))
        a, b = y[:, cuts[0] : cuts[1]], y[:, cuts[2] : cuts[3]]
        joined = np.concatenate([a, b, fn.conv2d(b, filters(16, b.shape[1], 3), padding=1)], 1)
        return fn.conv2d(joined, filters(8, joined.shape[1]))

    text = checked_plan(block, normal((2, 5, 7, 9)))
    assert parts_joined(text) == [parts] and len(placed(text)) == 1 + (cuts == (0, 16, 16, 32))


@each_layout
@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_an_image_is_computed_within_its_padding(layout, mode):
    def padded(x):
        y = np.pad(fn.conv2d(x, filters(16, 5)), [(0, 0), (0, 0), (2, 1), (1, 3)], mode)
        return fn.conv2d(y, filters(16, 16, 3))

    assert placed(checked_plan(padded, layout(normal((2, 5, 7, 9))))) == ["conv2d"]


def test_pieces_that_differ_along_another_axis_stay_apart():
    checked_plan(lambda x: np.concatenate([x[:2, :3], x[2:, 3:]], 1), normal((4, 6)))
    checked_plan(lambda x: np.concatenate([x[::-1, :3], x[:, 3:]], 1), normal((4, 6)))


def test_zeros_are_padding_across_a_transpose():
    def layer(x):
        planes = np.pad(x, [(0, 0), (0, 1), (1, 2), (0, 0)]).transpose(0, 3, 1, 2)
        return fn.conv2d(planes, filters(16, 8, 3), stride=2).transpose(0, 2, 3, 1)

    assert steps(checked_plan(layer, normal((2, 9, 12, 8)))) == ["conv2d"]


@each_layout
@pytest.mark.parametrize(
    ("plane", "options", "count"),
    [
        ((9, 11), {"dilation": 12, "padding": 12}, 1),
        ((9, 11), {"dilation": 8, "padding": 8}, 9),
        ((9, 30), {"dilation": 8, "padding": 8}, 3),
        ((9, 9), {"dilation": 8, "padding": (9, 8), "stride": (1, 2)}, 5),
        ((2, 2), {"dilation": 5, "padding": 9}, 1),
        ((1, 1), {"padding": 1}, 1),
    ],
    ids=str,
)
def test_taps_that_meet_only_padding_are_left_out(layout, plane, options, count):
    x, weight, bias = layout(normal((2, 20, *plane))), filters(24, 20, 3), normal((24,))
    exact = oracles.conv2d(x, weight, bias, **options)
    residual = layout(normal(exact.shape))
    compiled = fn.compile(lambda x, r: np.maximum(fn.conv2d(x, weight, bias, **options) + r, 0))
    assert_within(compiled(x, residual), np.maximum(exact + residual, 0), 1e-5)
    assert steps(compiled.explain(x, residual)).count("conv2d") == count


@each_layout
def test_wide_groups_are_convolved_one_by_one(layout):
    x, weight, bias = layout(normal((1, 64, 20, 24))), filters(80, 32, 3), normal((80,))
    residual = layout(normal((1, 80, 20, 24)))
    compiled = fn.compile(lambda x, r: np.maximum(fn.conv2d(x, weight, bias, padding=1, groups=2) + r, 0))
    exact = np.maximum(oracles.conv2d(x, weight, bias, padding=1, groups=2) + residual, 0)
    assert_within(compiled(x, residual), exact, 1e-4)
    assert steps(compiled.explain(x, residual)).count("conv2d") == 2


@each_layout
@pytest.mark.parametrize("width", [4, 8])
def test_narrow_groups_keep_a_nan_to_themselves(layout, width):
    x, weight, bias = channels_last(normal((2, 72, 6, 50))), filters(72, width, 3), normal((72,))
    x[0, 9, 3, 3], residual, options = np.nan, layout(normal(x.shape)), {"padding": 1, "groups": 72 // width}
    compiled = fn.compile(lambda x, r: np.tanh(fn.conv2d(x, weight, bias, **options) + r) * r)
    exact = np.tanh(oracles.conv2d(x, weight, bias, **options) + residual) * residual
    np.testing.assert_allclose(compiled(x, residual), exact, atol=1e-5)
    assert np.isnan(exact).sum() == 9 * width


@each_layout
@pytest.mark.parametrize(
    ("shape", "stride", "padding", "extra"),
    [
        ((32, 16, 4, 4), (2, 2), (1, 1), 0),
        ((32, 3, 3, 3), (2, 2), (1, 1), 1),
        ((32, 1, 6, 5), (2, 3), (2, 1), 0),
    ],
    ids=str,
)
def test_the_phases_of_a_transposed_convolution_as_one(layout, shape, stride, padding, extra):
    x, weight, bias = layout(normal((2, 32, 15, 19))), normal(shape) / 10, normal(shape[1:2])
    options = {"stride": stride, "padding": padding, "output_padding": extra}
    exact = conv_transpose(x, weight, bias, stride, padding, (1, 1), 1, (extra, extra))
    compiled = fn.compile(lambda x: np.tanh(fn.conv_transpose2d(x, weight, bias, **options)))
    assert_within(compiled(x), np.tanh(exact), 1e-4)


def test_a_detectors_boxes_are_written_in_the_order_of_its_result():
    def head(x):
        y = (
            fn.conv2d(x, filters(3 * 12, 5))
            .transpose(0, 2, 3, 1)
            .reshape(2, 7, 9, 3, 12)
            .transpose(0, 3, 1, 2, 4)
        )
        return np.concatenate([y[..., :4] * 2, y[..., 4:]], 4).reshape(2, -1, 12)

    assert steps(checked_plan(head, normal((2, 5, 7, 9)))) == ["conv2d", "multiply", "concatenate"]


@each_layout
def test_a_pixel_shuffle_leaves_the_channels_last(layout):
    def upscale(x):
        y = np.maximum(fn.conv2d(x, filters(8 * 6, 5, 3), normal((48,)), padding=1), 0)
        y = y.reshape(2, 8, 2, 3, 7, 9).transpose(0, 1, 4, 2, 5, 3).reshape(2, 8, 14, 27)
        return fn.conv2d(y, filters(3, 8))

    assert "float32[2, 14, 27, 8]" in checked_plan(upscale, layout(normal((2, 5, 7, 9))))
