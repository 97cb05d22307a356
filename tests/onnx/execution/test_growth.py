"""Ten times the job takes about ten times the memory, and the work in Python, which is counted in calls."""

import cProfile
import pstats
import re

import numpy as np
import pytest
from arrays import normal
from onnx_files import load


def layers(count):
    layer = "a{i} = MatMul(v{i}, w) b{i} = Add(a{i}, v{i}) v{j} = LayerNormalization(b{i}, g)"
    nodes = " ".join(layer.format(i=i, j=i + 1) for i in range(count))
    return f"v0 = Relu(x) {nodes} y = Neg(v{count})", 64


def branches(count):
    nodes = " ".join(f"k{i} = Constant<value_float={i}.5>() a{i} = Pow(x, k{i})" for i in range(4 * count))
    return f"{nodes} y = Concat<axis=0>({', '.join(f'a{i}' for i in range(4 * count))})", 64


def iterations(count):
    body = "b (int64 i, bool c, float[] s) => (bool c, float[] t, float[] u) { t = Add(s, g) u = Sin(t) }"
    return f"n = Shape<end=1>(x) z, y = Loop<body = {body}>(n, , g)", 100 * count


def recurrence(count):
    return "a = Unsqueeze(x, one) y = RNN<hidden_size=16>(a, r, r)", 100 * count


def attention(count):
    """Its work, and its mask of a byte each, follow the pairs of tokens."""
    return "a = Unsqueeze(x, two) y = Attention<is_causal=1>(a, a, a)", int(100 * count**0.5)


def costs(body, rows):
    weights = {"w": normal((16, 16)), "g": normal((16,)), "r": normal((1, 16, 16)), "one": [1], "two": [0, 1]}
    with cProfile.Profile() as profile:
        model, x = load("(float[n, 16] x) => (float[] y)", body, 23, **weights), abs(normal((rows, 16)))
        model(x)
    peak, unit = re.search(r"peak memory of the plan: (\S+) (.)", model.explain({"x": x})).groups()
    return np.array([pstats.Stats(profile).total_calls, float(peak) * 1024 ** "bKM".index(unit)])


@pytest.mark.parametrize("job", [layers, branches, iterations, recurrence, attention])
def test_ten_times_the_job(job):
    _, usual, larger = (costs(*job(count)) for count in (1, 8, 80))
    assert (larger <= 11 * usual).all(), (usual, larger)
