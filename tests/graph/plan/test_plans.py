"""What a plan fuses and where it puts values, and that none of it changes the results."""

import math
import re

import numpy as np
import pytest
from arrays import FLOAT32, FLOAT64, channels_last, each_layout, memory_order, normal
from expressions import each_expression, expression
from plans import checked_plan, steps
from scipy.special import erf, expit

import fastnorm as fn

X, IMAGE = normal((5, 7)), normal((2, 16, 10, 12))
FILTERS, GAIN, SHIFT = normal((16, 16, 3, 3)) / 12, 1.5 + normal(16) / 4, normal(16, seed="shift")


@each_expression
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_every_expression_compiles(name, dtype):
    function, arrays = expression(name, dtype)
    for layout in (
        np.asarray,
        lambda x: np.asarray(x, order="F"),
        lambda x: channels_last(x) if x.ndim > 2 else x,
    ):
        assert checked_plan(function, *map(layout, arrays), tolerance=2e-5 if dtype == FLOAT32 else 1e-12)


ROOT = math.sqrt(2 / math.pi)
ACTIVATIONS = [
    ("gelu", lambda x: 0.5 * x * (1 + erf(x / math.sqrt(2)))),
    ("gelu", lambda x: x * (erf(0.7071067811865476 * x) + 1) / 2),
    ("gelu", lambda x: x * (0.5 * (1 + erf(x / np.sqrt(2))))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + np.tanh(ROOT * (x + 0.044715 * x**3)))),
    ("gelu_tanh", lambda x: 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x * x * x)))),
    ("silu", lambda x: x / (1 + np.exp(-x))),
    ("silu", lambda x: x * (1 / (np.exp(-x) + 1))),
    ("silu", lambda x: expit(x) * x),
    ("relu", lambda x: np.maximum(0, x)),
    ("leaky_relu", lambda x: np.where(x > 0, x, 0.2 * x)),
    ("softmax", lambda x: (e := np.exp(x - x.max(1)[:, None])) / e.sum(1)[:, None]),
]


@pytest.mark.parametrize(("name", "function"), ACTIVATIONS)
def test_an_activation_written_out_is_found(name, function):
    assert [step.removeprefix("astype+") for step in steps(checked_plan(function, X))] == [name]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: 0.5 * x * (1 + erf(x / 1.41)),
        lambda x: 0.5 * x * (1 + erf(x.T / math.sqrt(2))),
        lambda x: x / (2 + np.exp(-x)),
        lambda x: np.maximum(x, 1e-3),
        lambda x: np.where(x > 0, x, 0.2 * x.T),
        lambda x: (e := np.exp(x - x.max(1)[:, None])) / e.sum(1),
    ],
)
def test_a_near_activation_is_not(function):
    assert not {"gelu", "silu", "relu", "leaky_relu", "softmax"} & set(
        "+".join(steps(checked_plan(function, X[:, :5]))).split("+")
    )


def conv(x, **options):
    return fn.conv2d(x, FILTERS, padding=1, **options)


def normed(x, **options):
    return fn.batch_norm(x, SHIFT, GAIN, GAIN, SHIFT, **options)


PLANS = {
    "all into one": (lambda x: np.maximum(normed(conv(x)) + x, 0), ["conv2d"]),
    "written-out batch norm": (
        lambda x: (conv(x) - SHIFT[:, None, None]) / GAIN[:, None, None] * 2,
        ["conv2d"],
    ),
    "dead code": (lambda x: (np.exp(x), conv(x) + 1)[1], ["conv2d"]),
    "a repeat": (lambda x: np.exp(x) * np.exp(x), ["exp+multiply"]),
    "norm after an activation": (lambda x: normed(conv(x, activation="relu")), ["conv2d", "batch_norm"]),
    "norm after a residual": (lambda x: normed(conv(x) + x), ["conv2d", "batch_norm"]),
    "norm along another axis": (
        lambda x: fn.batch_norm(conv(x), SHIFT[:12], GAIN[:12], channel_axis=3),
        ["conv2d", "batch_norm"],
    ),
    "a gain along another axis": (lambda x: conv(x) * GAIN[:12], ["conv2d"]),
    "a result used twice": (lambda x: (y := conv(x), normed(y)), ["conv2d", "batch_norm"]),
    "added to itself": (lambda x: (y := conv(x)) + y, ["conv2d"]),
    "subtracted from a constant": (lambda x: 1 - conv(x), ["conv2d"]),
    "two activations": (lambda x: np.maximum(conv(x, activation="silu"), 0), ["conv2d"]),
    "linear": (lambda x: expit(x @ FILTERS.reshape(12, -1)[:, :12] + SHIFT[:12] + x), ["linear"]),
}


@each_layout
@pytest.mark.parametrize("name", PLANS)
def test_what_is_fused(name, layout):
    function, expected = PLANS[name]
    assert steps(checked_plan(function, layout(IMAGE), tolerance=1e-4)) == expected


@each_layout
def test_a_chain_is_channels_last_inside_and_like_its_input_outside(layout):
    def network(x):
        skip = conv(x)
        joined = np.concatenate([fn.resize(conv(fn.max_pool2d(skip, 2)), scale=2), skip], 1)
        return fn.conv2d(joined, FILTERS.reshape(8, 32, 3, 3))

    x = layout(IMAGE)
    text = checked_plan(network, x, tolerance=1e-4)
    assert text.count("into its concatenation") == 2 and text.count("channels-last") >= 5
    assert memory_order(fn.compile(network)(x)) == memory_order(x)


def test_a_long_chain_runs_in_place_and_reuses_its_buffers():
    def chain(x):
        for _ in range(50):
            x = np.tanh(x * 2 + 1) - x[::-1].max()
        return x

    text = checked_plan(chain, normal((512, 512)))
    assert text.count("in place") == 49 and float(re.search(r"peak memory.*: (.*) MiB", text)[1]) < 1.1


@pytest.mark.parametrize("alive", [3, 20, 90], ids=["few slots", "many slots", "first fit"])
def test_values_of_unlike_sizes_that_live_together_do_not_overlap(alive):
    lengths = np.random.default_rng(alive).integers(1, 700, 2 * alive)

    def network(x):
        values, total = [], x[:1]
        for length in map(int, lengths):
            values.append(fn.softmax(x[:length] + total))
            if len(values) > alive:
                total = values.pop(length % alive).max(keepdims=True)
        for value in values:
            total = (value + total).max(keepdims=True)
        return total

    checked_plan(network, normal((700,)))


def test_an_empty_batch_compiles():
    assert checked_plan(
        lambda x: np.concatenate([np.maximum(conv(x), 0), x], 1).reshape(0, 32, 120), IMAGE[:0]
    )


def _standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)


def _overwritten(a, b):
    a = a * 1
    a[:, 1:3] += b[:, :2]
    return a


SIDE = 8
CONSTANTS = normal((SIDE, SIDE, 3, 3)) / 9, normal(SIDE), normal((SIDE, SIDE)) / 3
# Each keeps the shape (SIDE,) * 4, on which every wrong broadcast is possible.
MOVES = [
    lambda a, b: a + b,
    lambda a, b: a - np.tanh(b),
    lambda a, b: a * np.sin(b),
    lambda a, b: np.maximum(a, 0),
    lambda a, b: a * expit(a),
    lambda a, b: a.transpose(0, 2, 3, 1),
    lambda a, b: a.transpose(0, 3, 1, 2),
    lambda a, b: a[:, ::-1],
    lambda a, b: a.reshape(SIDE, -1).T.reshape(a.shape),
    lambda a, b: np.broadcast_to(a[:1], a.shape),
    lambda a, b: a * CONSTANTS[1],
    lambda a, b: a + CONSTANTS[1][:, None, None],
    lambda a, b: a * np.tanh(b[0, 0, 0]) + b[1, :, :1, :1],
    lambda a, b: a - b.mean((2, 3), keepdims=True),
    lambda a, b: a @ CONSTANTS[2],
    lambda a, b: np.tanh(a) @ b / 3,
    lambda a, b: _standardized(a, -1),
    lambda a, b: _standardized(a + b, 1),
    lambda a, b: _standardized(a, (0, 2, 3)),
    lambda a, b: _standardized(a.reshape(SIDE, 2, -1), -1).reshape(a.shape),
    lambda a, b: fn.batch_norm(a, CONSTANTS[1], 1 + abs(CONSTANTS[1])),
    lambda a, b: fn.conv2d(a, CONSTANTS[0], padding=1),
    lambda a, b: fn.conv2d(a, CONSTANTS[0], padding=1) + b,
    lambda a, b: fn.conv2d(a, CONSTANTS[0][:, :1], padding=1, groups=SIDE),
    lambda a, b: fn.conv2d(a, CONSTANTS[0], padding=1, channel_axis=-1),
    lambda a, b: fn.resize(fn.avg_pool2d(a, 2), scale=2),
    lambda a, b: np.concatenate([a, b], 1)[:, ::2],
    lambda a, b: np.concatenate([a, b, a])[4:12],
    lambda a, b: np.concatenate([np.concatenate([a, b], 1), b], 1)[:, 1::3] * 0.5,
    lambda a, b: fn.conv2d(np.concatenate([a, b], 1), np.tile(CONSTANTS[0], (1, 2, 1, 1)), padding=1),
    _overwritten,
]


@pytest.mark.parametrize("batch", range(12))
def test_random_graphs_agree(batch):
    for seed in range(25 * batch, 25 * batch + 25):

        def function(*inputs, seed=seed):
            rng, values = np.random.default_rng(seed), list(inputs)
            for _ in range(rng.integers(2, 16)):
                a, b = (values[-min(rng.geometric(chance), len(values))] for chance in (0.7, 0.3))
                values.append(MOVES[rng.integers(len(MOVES))](a, b))
            return values[-1], *(values[index] for index in rng.integers(len(values), size=seed % 3))

        x, y = (normal((SIDE,) * 4, FLOAT64, name) for name in "xy")
        dtype, tolerance = (FLOAT32, 1e-3) if seed % 2 else (FLOAT64, 1e-6)
        checked_plan(function, x.astype(dtype), channels_last(y.astype(dtype)), tolerance=tolerance)
