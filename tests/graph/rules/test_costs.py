"""The memory and the work of preparing a plan grow no faster than the graph."""

import sys

import numpy as np
import pytest
from arrays import assert_within, normal
from plans import steps

import fastnorm as fn
from fastnorm.graph.weights import constants, copies

WIDTH, USES = 32, 24
WEIGHT = normal((WIDTH, WIDTH)) / 6
GAINS = 1 + normal((USES, WIDTH), seed="gains") / 10
SIBLINGS = normal((USES, WIDTH, 2), seed="siblings") / 6
ROWS = normal((USES, 64, WIDTH), seed="rows")


def as_image(rows):
    return rows.T.reshape(1, WIDTH, 8, 8)


def normalized(y, gain):
    return (y - gain) / np.sqrt(gain + 1e-5) * gain


def convolved(x, bias=None):
    return fn.conv2d(as_image(x), WEIGHT.T[..., None, None], bias)


# Each has a use of the shared weight, and the same in plain NumPy if that differs.
USES_OF_A_WEIGHT = {
    "gain": (lambda x, use: x @ WEIGHT * GAINS[use], None),
    "added bias": (lambda x, use: x @ WEIGHT + GAINS[use], None),
    "one gain and many biases": (lambda x, use: x @ WEIGHT * GAINS[0] + GAINS[use], None),
    "one bias and many gains": (lambda x, use: (x @ WEIGHT + GAINS[0]) * GAINS[use], None),
    "own bias": (
        lambda x, use: convolved(x, GAINS[use]),
        lambda x, use: as_image(x @ WEIGHT + GAINS[use]),
    ),
    "batch norm": (
        lambda x, use: fn.batch_norm(convolved(x), GAINS[use], GAINS[use], GAINS[use], eps=1e-5),
        lambda x, use: as_image(normalized(x @ WEIGHT, GAINS[use])),
    ),
    "sibling": (lambda x, use: np.concatenate([x @ WEIGHT, x @ SIBLINGS[use]], 1), None),
    "next layer": (lambda x, use: x @ WEIGHT[:, :16] @ np.tile(SIBLINGS[use, :16], 8), None),
}


@pytest.fixture
def packed(monkeypatch):
    """Lists the weights that are packed, with an allowance of two further copies."""
    weights, pack = [], constants.Preparation

    def noting(prepared, arrays):
        weights.append(arrays[0])
        return pack(prepared, arrays)

    monkeypatch.setattr(copies, "_ALLOWANCE", 2 * WEIGHT.nbytes)
    monkeypatch.setattr(constants, "Preparation", noting)
    return weights


@pytest.mark.parametrize("name", USES_OF_A_WEIGHT)
def test_a_shared_weight_is_not_copied_for_each_use(packed, name):
    layer, oracle = USES_OF_A_WEIGHT[name]
    results = fn.compile(lambda xs: [layer(x, use) for use, x in enumerate(xs)])(list(ROWS))
    assert sum(2 * weight.size >= WEIGHT.size for weight in packed) <= 6
    for use, result in enumerate(results):
        assert_within(result, (oracle or layer)(ROWS[use].astype(float), use), 2e-5)


def test_layers_that_share_all_their_constants_are_all_folded(packed):
    text = fn.compile(lambda xs: [x @ WEIGHT * GAINS[0] + GAINS[1] for x in xs]).explain(list(ROWS))
    assert steps(text) == ["linear"] * USES and "then" not in text
    assert len(packed) <= 1


def calls_to_prepare(function, x):
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1

    compiled, earlier = fn.compile(function), sys.getprofile()
    sys.setprofile(note)
    try:
        compiled.explain(x)
    finally:
        sys.setprofile(earlier)
    return count


BRANCHES = {
    "plain": lambda x, weight: x @ weight,
    "activated": lambda x, weight: np.maximum(x @ weight, 0),
    "with an epilogue": lambda x, weight: np.tanh(x @ weight),
    "exact sums": lambda x, weight: x @ np.rint(weight * 50),
    "concatenated": lambda x, weight: np.concatenate([x, x @ weight, x], 1),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_many_layers_on_one_input_take_linear_work(name):
    def calls(layers):
        weights = normal((layers, 8, 4))
        return calls_to_prepare(lambda x: [BRANCHES[name](x, weight) for weight in weights], normal((2, 8)))

    calls(2)
    assert calls(200) < 11 * calls(20)
