"""The kernel of LSTM and GRU layers."""

import numpy as np
import pytest
from arrays import assert_same_bits
from machines import each_isa  # noqa: F401
from onnx_files import model_of

import fastnorm as fn

GATES = {"LSTM": 4, "GRU": 3}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def turn(layer, new, old, hidden, cell):
    if layer == "LSTM":
        into, out, forget, given = np.split(new + old, 4)
        cell = sigmoid(forget) * cell + sigmoid(into) * np.tanh(given)
        return sigmoid(out) * np.tanh(cell), cell
    update, reset = sigmoid((new + old).reshape(3, -1)[:2])
    given = np.tanh(np.split(new, 3)[2] + reset * np.split(old, 3)[2])
    return (1 - update) * given + update * hidden, cell


def expected(layer, direction, x, lengths, h0, c0, w, r, b):
    x, hidden, cell, w, r, b = (array.astype(float) for array in (x, h0, c0, w, r, b))
    y = np.zeros((len(x), *hidden.shape))
    for way, row in np.ndindex(hidden.shape[:2]):
        (of_input, of_state), at = np.split(b[way], 2), (way, row)
        for time in range(lengths[row])[:: -1 if way or direction == "reverse" else 1]:
            new, old = w[way] @ x[time, row] + of_input, r[way] @ hidden[at] + of_state
            hidden[at], cell[at] = turn(layer, new, old, hidden[at], cell[at])
            y[time, way, row] = hidden[at]
    hidden[:, lengths == 0] = 0
    if layer == "LSTM":
        cell[:, lengths == 0] = 0
    return y, hidden, cell


def layer_of(layer, direction, size, rng):
    ways, rows = 1 + (direction == "bidirectional"), GATES[layer] * size
    shapes = {"w": (ways, rows, 5), "r": (ways, rows, size), "b": (ways, 2 * rows)}
    weights = {
        name: rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5 for name, shape in shapes.items()
    }
    options = f'hidden_size={size}, direction="{direction}"'
    body = (
        f"y, h, c = LSTM<{options}>(x, w, r, b, n, h0, c0)"
        if layer == "LSTM"
        else f"y, h = GRU<{options}, linear_before_reset=1>(x, w, r, b, n, h0) c = Identity(c0)"
    )
    inputs = f"float[t,m,5] x, int32[m] n, float[{ways},m,{size}] h0, float[{ways},m,{size}] c0"
    model = model_of(f"({inputs}) => (float[] y, float[] h, float[] c)", body, **weights)

    def feed(turns, batch):
        lengths = rng.integers(turns + 1, size=batch, dtype=np.int32)
        lengths[0] = turns
        states = rng.standard_normal((2, ways, batch, size), np.float32)
        return rng.standard_normal((turns, batch, 5), np.float32), lengths, *states

    return fn.onnx.load(model.SerializeToString()), weights, feed


@pytest.mark.usefixtures("each_isa")
@pytest.mark.parametrize("layer", GATES)
@pytest.mark.parametrize(("direction", "size"), [("forward", 1), ("reverse", 37), ("bidirectional", 32)])
def test_sequences_of_any_lengths_take_one_step(layer, direction, size):
    model, weights, feed = layer_of(layer, direction, size, np.random.default_rng(0))
    for shape in (5, 9), (1, 1), (4, 2), (3, 5), (2, 16):
        inputs = feed(*shape)
        for found, exact in zip(model(*inputs), expected(layer, direction, *inputs, **weights), strict=True):
            np.testing.assert_allclose(found, exact, atol=3e-6, rtol=0)
    text = model.explain(dict(zip(model.input_names, inputs)))
    assert "recurrent" in text and "scan" not in text


@pytest.mark.parametrize("layer", GATES)
@pytest.mark.parametrize(("size", "batch"), [(300, 1), (70, 40), (200, 13)])
def test_the_bits_are_the_same_on_any_number_of_threads(layer, size, batch):
    model, weights, feed = layer_of(layer, "bidirectional", size, np.random.default_rng(1))
    inputs = feed(4, batch)
    fn.set_num_threads(1)
    alone = model(*inputs)
    exact = expected(layer, "bidirectional", *inputs, **weights)
    np.testing.assert_allclose(alone[0], exact[0], atol=1e-5, rtol=0)
    for threads in (2, 7, 32):
        fn.set_num_threads(threads)
        for found, same in zip(model(*inputs), alone):
            assert_same_bits(found, same)


@pytest.mark.parametrize("layer", GATES)
def test_a_nan_stays_in_its_sequence_and_padding_is_not_read(layer):
    model, _, feed = layer_of(layer, "bidirectional", 20, np.random.default_rng(2))
    x, lengths, *states = feed(4, 3)
    lengths[:] = 4, 2, 4
    clean = model(x, lengths, *states)[0]
    x[0, 0], x[2:, 1] = np.nan, np.nan
    y = model(x, lengths, *states)[0]
    assert np.isnan(y[:, 0, 0]).all()
    assert_same_bits(y[:, :, 1:].copy(), clean[:, :, 1:].copy())
    with pytest.raises(ValueError, match="out of range"):
        model(x, lengths + 1, *states)
