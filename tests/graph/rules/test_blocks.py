"""What a plan makes of the layers of mobile networks: blocks around a depthwise layer, and gates."""

import hard_data
import numpy as np
import oracles
import pytest
from arrays import assert_same_bits, assert_within
from machines import ROUNDS, SEED, each_isa  # noqa: F401
from plans import steps

import fastnorm as fn

ACTIVATIONS = None, "relu", "leaky_relu", "silu", "gelu", "relu6", "hard_swish"


class Layer:
    """A convolution, an activation and a rescaling, which `conv2d` may be fastnorm's or the oracle's."""

    def __init__(self, rng, channels, outputs, size=(1, 1), activation=None, rescaled=False, **options):
        shape = outputs, channels // options.get("groups", 1), *size
        self.weight = hard_data.weights(rng, shape, "trained")
        self.bias = rng.standard_normal(outputs, np.float32) if rng.random() < 0.8 else None
        self.activation, self.rescaled, self.options = activation, rescaled, options

    def __call__(self, conv2d, x, residual=None, **options):
        fused = {"relu6": "relu", "hard_swish": None}.get(self.activation, self.activation)
        if residual is not None:
            return self(conv2d, x, **options) + residual
        y = conv2d(x, self.weight, self.bias, activation=fused, **self.options, **options)
        if self.activation == "relu6":
            y = np.minimum(y, 6)
        elif self.activation == "hard_swish":
            y = y * np.clip(y + 3, 0, 6) / 6
        return y * 0.75 + 0.5 if self.rescaled else y


def checked(network, x, precision="default", tolerance=2e-5):
    """Return the plan of a network that agrees with the oracle, and has the same bits on any team."""
    compiled = fn.compile(lambda x: network(fn.conv2d, x), precision=precision)
    text, expected = compiled.explain(x), network(oracles.conv2d, x.astype(float))
    fn.set_num_threads(1)
    found = compiled(x)
    assert_within(found, expected, tolerance * (1 + np.abs(expected)), text)
    for threads in (2, 3, 16):
        fn.set_num_threads(threads)
        assert_same_bits(compiled(x), found, text)
    return text


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("case", range(40 * ROUNDS))
def test_a_block_is_one_step(case):
    rng = np.random.default_rng([SEED, case])
    expands, projects = [(True, True), (True, False), (False, True)][case % 3]
    channel_axis = int(rng.choice([1, -1]))
    wide = int(rng.choice([8, 13, 16, 40, 72, 131, 300]))
    narrow, outputs = (int(rng.choice([8, 11, 24, 70])) if has else wide for has in (expands, projects))
    size = int(rng.choice([1, 2, 3, 5, 7])), int(rng.choice([3, 5, 7]))
    stride = int(rng.integers(1, min(size[0], 3) + 1)), int(rng.integers(1, 3))
    # Some padding is so wide that outputs read nothing else.
    padding = tuple(int(rng.choice([0, side // 2, side // 2, side + 1])) for side in size)
    plane = [(11, 12), (2, 140), (40, 9), (5, 300), (110, 1)][rng.integers(5)]
    height, width = ((length - 1) * step + side for length, step, side in zip(plane, stride, size))

    def layer(*arguments, **options):
        activation = ACTIVATIONS[rng.integers(len(ACTIVATIONS))]
        rescaled = bool(activation) and rng.random() < 0.4
        return Layer(rng, *arguments, activation=activation, rescaled=rescaled, **options)

    stem, expand, project = (
        Layer(rng, 3, narrow, activation="relu"),
        layer(narrow, wide),
        layer(wide, outputs),
    )
    depthwise = layer(wide, wide, size, stride=stride, padding=padding, groups=wide)
    factors = rng.standard_normal((outputs, 1, 1) if channel_axis == 1 else outputs, np.float32)

    def network(conv2d, x):
        y = start = stem(conv2d, x, channel_axis=channel_axis)
        y = expand(conv2d, y, channel_axis=channel_axis) if expands else y
        y = depthwise(conv2d, y, channel_axis=channel_axis)
        y = project(conv2d, y, channel_axis=channel_axis) if projects else y
        # The stem has a second use, which keeps it out of the block.
        return np.abs(y) * factors + start.max()

    x = rng.standard_normal((int(rng.integers(1, 4)), 3, height, width), np.float32)
    found = steps(checked(network, np.ascontiguousarray(np.moveaxis(x, 1, channel_axis))))
    assert found.count("mobile_block") == 1 and found.count("conv2d") == 1


def inverted_residual(rng, narrow, wide, activation="relu6"):
    stem, expand = Layer(rng, 3, narrow, (3, 3), padding=1), Layer(rng, narrow, wide, activation=activation)
    depthwise = Layer(rng, wide, wide, (3, 3), activation, padding=1, groups=wide)
    project = Layer(rng, wide, narrow)

    def network(conv2d, x):
        y = stem(conv2d, x)
        return project(conv2d, depthwise(conv2d, expand(conv2d, y)), y)

    return network, (stem, expand, depthwise, project)


@pytest.mark.parametrize(("narrow", "wide", "side"), [(16, 96, 30), (64, 384, 14), (24, 144, 150)])
def test_a_block_adds_its_own_input(narrow, wide, side):
    rng = np.random.default_rng(0)
    network, _ = inverted_residual(rng, narrow, wide)
    text = checked(network, rng.standard_normal((1, 3, side, side), np.float32))
    assert steps(text)[:2] == ["conv2d", "mobile_block"] and "residual" in text


@pytest.mark.parametrize("kind", hard_data.INPUTS)
def test_a_block_is_as_right_as_its_sums(kind):
    rng = np.random.default_rng(1)
    _, layers = inverted_residual(rng, 16, 48, None)
    x = hard_data.inputs(rng, (2, 3, 20, 23), kind=kind)

    def network(conv2d, x, *weights):
        for layer, weight in zip(layers, weights):
            x = conv2d(x, weight, **layer.options)
        return x

    weights = [layer.weight for layer in layers]
    compiled = fn.compile(lambda x: network(fn.conv2d, x, *weights), precision="high")
    assert "mobile_block" in compiled.explain(x)
    x = np.clip(x, -1e30, 1e30)
    hard_data.assert_as_right_as_float32(
        compiled(x), lambda *arrays: network(oracles.conv2d, *arrays), x, *weights
    )


def test_a_wide_image_that_is_read_again_is_written_out():
    rng = np.random.default_rng(2)
    _, (stem, expand, depthwise, project) = inverted_residual(rng, 16, 48)

    def network(conv2d, x):
        wide = expand(conv2d, stem(conv2d, x))
        filtered = depthwise(conv2d, wide)
        return np.concatenate([project(conv2d, filtered), filtered, wide], 1)

    assert "mobile_block" not in checked(network, rng.standard_normal((1, 3, 16, 16), np.float32))


def test_a_layer_between_two_depthwise_ones_goes_with_the_second():
    rng = np.random.default_rng(3)
    layers = [Layer(rng, 3, 16, (3, 3))]
    for channels in (16, 32):
        layers.append(Layer(rng, channels, channels, (3, 3), "hard_swish", True, groups=channels))
        layers.append(Layer(rng, channels, 2 * channels, activation="hard_swish", rescaled=True))

    def network(conv2d, x):
        for layer in layers:
            x = layer(conv2d, x)
        return x

    text = checked(network, rng.standard_normal((1, 3, 24, 24), np.float32))
    assert "1x1 hard_swish multiply add then 3x3 groups=32 hard_swish multiply add then 1x1" in text


@pytest.mark.parametrize(("channel_axis", "transposes"), [(1, False), (-1, False), (1, True)])
def test_linear_layers_over_the_pixels_join_a_block(channel_axis, transposes):
    rng = np.random.default_rng(6)
    stem, depthwise = Layer(rng, 3, 16), Layer(rng, 64, 64, (3, 3), "gelu", padding=1, groups=64)
    up, down = (hard_data.weights(rng, shape, "trained").T for shape in ((64, 16), (16, 64)))
    bias = rng.standard_normal(64, np.float32)

    def network(conv2d, x):
        tokens = np.tanh(stem(conv2d, x).reshape(2, 16, 180).mT)
        image = np.moveaxis((tokens @ up + bias).reshape(2, 12, 15, 64), -1, channel_axis)
        image = np.moveaxis(depthwise(conv2d, image, channel_axis=channel_axis), channel_axis, -1)
        return (image.swapaxes(1, 2) if transposes else image).reshape(2, 180, 64) @ down + tokens

    found = steps(checked(network, rng.standard_normal((2, 3, 12, 15), np.float32)))
    assert found.count("mobile_block") == 1 and found.count("linear") == transposes


def test_fast_precision_joins_the_layers_that_stay_in_floats():
    rng = np.random.default_rng(4)
    network, _ = inverted_residual(rng, 8, 24)
    assert "mobile_block" in checked(network, rng.standard_normal((1, 3, 20, 20), np.float32), "fast", 1e-3)


GATES = {
    "sigmoid": lambda sums: 1 / (1 + np.exp(-sums)),
    "hard sigmoid": lambda sums: np.clip(sums * 0.2 + 0.5, 0, 1),
    "a sixth of ReLU6": lambda sums: np.clip(sums + 3, 0, 6) / 6,
    "unbounded": np.exp,
}


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize(("channels", "outputs", "channel_axis"), [(88, 16, 1), (300, 43, 1), (13, 70, -1)])
def test_a_gate_goes_into_the_filters(gate, channels, outputs, channel_axis):
    rng = np.random.default_rng(5)
    stem, skip = Layer(rng, 3, channels, activation="relu"), Layer(rng, 3, outputs, activation="relu")
    excite, project = Layer(rng, channels, channels), Layer(rng, channels, outputs)

    def network(conv2d, x):
        y, options = stem(conv2d, x, channel_axis=channel_axis), {"channel_axis": channel_axis}
        means = y.mean((2, 3) if channel_axis == 1 else (1, 2), keepdims=True)
        gated = GATES[gate](excite(conv2d, means, **options)) * y
        return project(conv2d, gated, skip(conv2d, x, **options), **options)

    # Each image has a gate of its own.
    x = (rng.standard_normal((5, 3, 13, 17)) + rng.standard_normal((5, 3, 1, 1))).astype(np.float32)
    text = checked(network, np.ascontiguousarray(np.moveaxis(x, 1, channel_axis)), tolerance=1e-4)
    assert ("gated_conv2d" in text) == (gate != "unbounded")


# Each has a gate, a precision, and the sizes of the weights, the image and the gate's input.
RISKY_GATES = {
    "high precision": (GATES["sigmoid"], "high", 1, 1, 1),
    "no lower bound": (lambda sums: np.minimum(sums, 1), "default", 100, 1e-10, -1e37),
    "tiny weights": (GATES["sigmoid"], "default", 1e-30, 1e30, -25),
    "huge weights": (lambda sums: np.clip(sums, 0, 6), "default", 5e37, 1e-10, 9),
}


@pytest.mark.parametrize("case", RISKY_GATES)
def test_a_gate_stays_on_the_image_where_the_filters_would_suffer(case):
    rng, (gate, precision, *sizes) = np.random.default_rng(9), RISKY_GATES[case]
    weight, x = rng.standard_normal((8, 16, 1, 1)), rng.standard_normal((1, 12, 12, 16))
    sums = rng.uniform(0.9, 1, (1, 1, 1, 16))
    weight, x, sums = (np.float32(array * size) for array, size in zip((weight, x, sums), sizes))
    compiled = fn.compile(
        lambda x, sums: fn.conv2d(x * gate(sums), weight, channel_axis=-1), precision=precision
    )
    expected = oracles.conv2d(x * gate(sums.astype(float)), weight, channel_axis=-1)
    assert_within(compiled(x, sums), expected, 1e-5 * np.abs(expected).max())
    assert "gated_conv2d" not in compiled.explain(x, sums)


@pytest.mark.parametrize("channels", [19, 200])
@pytest.mark.parametrize("huge", [1e37, np.inf])
def test_a_weight_that_its_gate_would_flush_still_counts(channels, huge):
    rng = np.random.default_rng(10)
    weight = np.float32(rng.standard_normal((8, channels, 1, 1)))
    x, sums = (
        np.float32(rng.standard_normal((3, 31, 29, channels))),
        np.zeros((3, 1, 1, channels), np.float32),
    )
    weight[:, 2], sums[1, ..., 2], x[1, 5:9, 7, 2] = 1e-9, -69, huge
    compiled = fn.compile(lambda x, sums: fn.conv2d(x * GATES["sigmoid"](sums), weight, channel_axis=-1))
    expected = np.einsum("nyxc,oc->nyxo", x * GATES["sigmoid"](sums.astype(float)), weight[..., 0, 0])
    np.testing.assert_allclose(compiled(x, sums), expected, atol=1e-4)
    assert "gated_conv2d" in compiled.explain(x, sums)


def test_a_gated_difference_of_equal_channels_is_zero():
    weight = np.float32([[1, -1], [-1, 1]]).reshape(2, 2, 1, 1)
    compiled = fn.compile(lambda x, sums: fn.conv2d(x * GATES["sigmoid"](sums), weight, channel_axis=-1))
    assert not compiled(
        np.full((1, 12, 12, 2), 1e6, np.float32), np.full((1, 1, 1, 2), 0.3, np.float32)
    ).any()


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("channel_axis", [1, -1])
@pytest.mark.parametrize(("wide", "plane"), [(88, (3, 96)), (21, (40, 203)), (5, (11, 13))])
def test_a_block_averages_its_rows_for_a_squeeze(channel_axis, wide, plane):
    rng = np.random.default_rng(7)
    stem, expand = Layer(rng, 3, 8, activation="relu"), Layer(rng, 8, wide, activation="silu")
    depthwise = Layer(rng, wide, wide, (5, 5), "hard_swish", True, padding=2, groups=wide)

    def network(conv2d, x):
        for layer in (stem, expand, depthwise):
            x = layer(conv2d, x, channel_axis=channel_axis)
        return x - 3 * x.mean((2, 3) if channel_axis == 1 else (1, 2), keepdims=True)

    x = rng.standard_normal((3, 3, *plane), np.float32)
    text = checked(network, np.ascontiguousarray(np.moveaxis(x, 1, channel_axis)))
    row_means = [3, wide, plane[0], 1] if channel_axis == 1 else [3, plane[0], 1, wide]
    assert f"float32{row_means}" in text


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize(("channels", "size", "stride"), [(96, 7, 1), (21, 5, 2), (384, 5, 1)])
def test_a_tall_window_alone_is_as_right_as_its_sums(channels, size, stride):
    rng = np.random.default_rng(8)
    x, weight = (
        hard_data.inputs(rng, (2, 23, 60, channels), -1),
        hard_data.weights(rng, (channels, 1, size, size)),
    )
    options = {"stride": stride, "padding": size // 2, "groups": channels, "channel_axis": -1}
    found = fn.conv2d(x, weight, **options)
    hard_data.assert_as_right_as_float32(found, lambda *arrays: oracles.conv2d(*arrays, **options), x, weight)
