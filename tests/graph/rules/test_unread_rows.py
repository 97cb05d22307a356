"""Rows that nothing reads are not computed, and those that are read keep their values."""

import re

import numpy as np
import pytest
from arrays import normal
from onnx_files import load
from plans import assert_close, checked_plan, steps

import fastnorm as fn

WIDTH, HEADS, TOKENS = 24, 4, 13
QKV, BIAS = normal((WIDTH, 3 * WIDTH), seed="qkv") / 5, normal((3 * WIDTH,), seed="bias")
OUT, UP, DOWN = (normal(shape, seed=shape[1]) / 5 for shape in [(WIDTH, WIDTH), (WIDTH, 40), (40, WIDTH)])
APART = [np.ascontiguousarray(part) for part in np.split(QKV, 3, 1)]


def by_head(x):
    return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)


PROJECTIONS = {
    "apart": lambda x: [by_head(x @ weight) for weight in APART],
    "split": lambda x: [by_head(part) for part in np.split(x @ QKV + BIAS, 3, -1)],
    "stacked": lambda x: list((x @ QKV + BIAS).reshape(*x.shape[:2], 3, HEADS, -1).transpose(2, 0, 3, 1, 4)),
    "by head": lambda x: np.split(by_head(x @ QKV + BIAS), 3, -1),
    "flat": lambda x: [
        by_head(part) for part in np.split((x.reshape(-1, WIDTH) @ QKV).reshape(*x.shape[:2], -1), 3, -1)
    ],
}


def normalized(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def block(x, project):
    q, k, v = project(normalized(x))
    scores = np.where(np.tri(TOKENS, dtype=bool), q @ k.mT / 3, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    x = x + (weights / weights.sum(-1, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape) @ OUT
    return x + (np.maximum(normalized(x).reshape(-1, WIDTH) @ UP, 0) @ DOWN).reshape(x.shape)


def result_sizes(text, operator="linear"):
    """How many elements each step of that operator writes."""
    lines = [line for line in text.splitlines() if line.startswith(operator)]
    return [
        int(np.prod([*map(int, re.findall(r"\d+", re.findall(r"\[(.*?)\]", line)[-1]))])) for line in lines
    ]


@pytest.mark.parametrize("projection", PROJECTIONS)
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    ("index", "rows"), [(0, 1), (-1, 1), (slice(-1, None), 1), (slice(4, 9), 5)], ids=str
)
def test_only_keys_and_values_keep_all_rows(projection, batch, index, rows):
    def function(x):
        return block(x, PROJECTIONS[projection])[:, index]

    x = normal((batch, TOKENS, WIDTH))
    text = checked_plan(function, x)
    assert_close(fn.compile(function)(x), function(x.astype(float)).astype(x.dtype))
    expected = [TOKENS * 2 * WIDTH, rows * WIDTH, rows * WIDTH, rows * 40, rows * WIDTH]
    assert sorted(result_sizes(text)) == sorted(batch * size for size in expected), text
    assert steps(text).count("attention") == 1, text


def test_one_image_of_a_batch_is_computed_alone():
    text = checked_plan(lambda x: block(x, PROJECTIONS["split"])[1], normal((3, TOKENS, WIDTH)))
    assert max(result_sizes(text)) == TOKENS * 3 * WIDTH, text


@pytest.mark.parametrize(
    "reader",
    [
        lambda y: (y[:, 0], y),
        lambda y: (y[:, 0], y[:, 1]),
        lambda y: y[:, 0] + y.sum(1),
        lambda y: (y - y.mean(1, keepdims=True))[:, 0],
        lambda y: fn.softmax(y, 1)[:, 0],
        lambda y: fn.layer_norm(y, axis=(1, 2))[:, 0],
        lambda y: np.cumsum(y, 1)[:, -1],
        lambda y: (y @ y.mT)[:, 0],
        lambda y: (y[:, ::-1] + y)[:, 0],
        lambda y: np.concatenate([y, y], 1)[:, TOKENS],
        lambda y: y.reshape(2, WIDTH, TOKENS)[:, 0],
        lambda y: y[:, ::4],
    ],
)
def test_rows_that_something_reads_are_kept(reader):
    text = checked_plan(lambda x: reader(x @ OUT), normal((2, TOKENS, WIDTH)))
    assert result_sizes(text) == [2 * TOKENS * WIDTH], text


def random_step(rng, shape):
    axis, order = int(rng.integers(len(shape))), rng.permutation(len(shape)).tolist()
    weight = normal((shape[-1], 6), seed=axis) / 3
    operand = normal([length if rng.random() < 0.5 else 1 for length in shape[axis:]], seed=axis)
    choices = [
        lambda x: x @ weight,
        lambda x: np.tanh(x @ weight),
        lambda x: x * operand + x,
        lambda x: x.transpose(order),
        lambda x: x.reshape(-1, shape[-1]),
        lambda x: x.reshape(2, -1, shape[-1]) if x.size // shape[-1] % 2 == 0 else x,
        lambda x: fn.softmax(x, axis),
        lambda x: x - x.mean(axis, keepdims=True),
        lambda x: np.concatenate([x, -x], axis),
        lambda x: np.flip(x, axis),
        lambda x: x[..., None, :][..., 0, : shape[-1]],
        lambda x: np.tanh(x @ x.mT / 9),
    ]
    return choices[rng.integers(len(choices))]


@pytest.mark.parametrize("seed", range(150))
def test_random_programs_keep_their_meaning(seed):
    rng, x = np.random.default_rng(seed), normal((2, 4, 6, WIDTH))
    program, y = [lambda x: x @ OUT], x
    for _ in range(rng.integers(1, 6)):
        program.append(random_step(rng, y.shape))
        y = program[-1](y)
    indices = [0, -1, slice(1, 3), slice(None), slice(None), slice(-1, None), slice(None, None, -1)]
    key = tuple(indices[rng.integers(len(indices))] for _ in y.shape[1:])

    def function(x):
        for step in program:
            x = step(x)
        return x[key]

    assert_close(fn.compile(function)(x), function(x.astype(float)).astype(x.dtype), 1e-4)


LAST_TOKEN = {
    "gather": "y = Gather<axis = 1>(h, back)",
    "slice": "y = Slice(h, starts, ends, axes)",
    "length": "n = Shape<start = 1, end = 2>(x) last = Add(n, back) y = Gather<axis = 1>(h, last)",
}


@pytest.mark.parametrize("reader", LAST_TOKEN)
def test_the_last_token_of_a_free_length(reader):
    body = """
        flat = Reshape(x, rows) wide = MatMul(flat, qkv) shape = Shape<end = 2>(x)
        whole = Concat<axis = 0>(shape, starts) all = Reshape(wide, whole)
        q, k, v = Split<axis = 2, num_outputs = 3>(all) keys = Transpose<perm = [0, 2, 1]>(k)
        scores = MatMul(q, keys) weights = Softmax(scores) mixed = MatMul(weights, v)
        sum = Add(mixed, x) h = MatMul(sum, up)
    """
    numbers = {"back": -1, "starts": [-1], "ends": [1 << 62], "axes": [1], "rows": [-1, WIDTH]}
    model = load(f"(float[b, t, {WIDTH}] x) => (y)", body + LAST_TOKEN[reader], qkv=QKV, up=UP, **numbers)
    for batch, tokens in (1, 1), (2, 9), (3, 20), (1, 2):
        x = normal((batch, tokens, WIDTH))
        q, k, v = np.split(x.astype(float) @ QKV, 3, -1)
        weights = np.exp(q @ k.mT)
        expected = (weights / weights.sum(-1, keepdims=True) @ v + x)[:, -1] @ UP
        assert_close(model.run(None, {"x": x})[0].reshape(batch, -1), expected.astype(x.dtype))
        text = model.explain({"x": x})
        assert sum(result_sizes(text)) == batch * (tokens * 2 * WIDTH + WIDTH + 40), text


def test_a_part_may_be_empty():
    body = "a = Tanh(extra) b = MatMul(x, up) h = Concat<axis = 2>(a, b) y = Gather<axis = 1>(h, back)"
    model = load(f"(float[b, t, {WIDTH}] x, float[b, t, n] extra) => (y)", body, up=UP, back=-1)
    for columns in 0, 5, 0:
        x, extra = normal((3, 4, WIDTH)), normal((3, 4, columns))
        expected = np.concatenate([np.tanh(extra), x.astype(float) @ UP], 2)[:, -1]
        assert_close(model.run(None, {"x": x, "extra": extra})[0], expected.astype(x.dtype))
        checked_plan(lambda x, extra: np.concatenate([np.tanh(extra), x @ UP], 2)[:, -1], x, extra)
