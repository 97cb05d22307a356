"""The random operators draw anew at every run, and a seed makes the draws repeatable."""

import pickle

import numpy as np
import pytest
from onnx_files import load

X = np.zeros(20000, np.float32)


@pytest.mark.parametrize(
    ("call", "mean", "deviation"),
    [
        ("RandomNormal<shape=[20000], mean=3.0, scale=2.0{}>()", 3, 2),
        ("RandomNormalLike<dtype=11{}>(x)", 0, 1),
        ("RandomUniform<shape=[20000], low=-1.0, high=5.0{}>()", 2, 3**0.5),
        ("RandomUniformLike<dtype=10{}>(x)", 0.5, 12**-0.5),
        ("Bernoulli<dtype=6{}>(shares)", 0.2, 0.4),
        ("Multinomial<sample_size=20000{}>(logits)", 0.4, 0.8),
    ],
)
def test_draws(call, mean, deviation):
    def two_runs(seed):
        weights = {"shares": X + 0.2, "logits": np.float32([[np.log(4), -np.inf, 0]])}
        model = load("(float[n] x) => (float[] y)", f"y = {call.format(seed)}", **weights)
        return np.stack([model(X), model(X)]).astype(float)

    seeded = two_runs(", seed=7.0")
    assert abs(seeded.mean() - mean) < 0.03 and abs(seeded.std() - deviation) < 0.03
    assert np.array_equal(seeded, two_runs(", seed=7.0"))
    others = *seeded, *two_runs(", seed=8.0"), *two_runs(""), *two_runs("")
    assert len({array.tobytes() for array in others}) == 8


def test_equal_nodes_draw_apart():
    model = load(
        "(float[9] x) => (float[] y)", "a = RandomNormalLike(x) b = RandomNormalLike(x) y = Sub(a, b)"
    )
    assert model(X[:9]).any()


def test_a_stream_goes_on_through_other_plans_and_starts_anew_in_a_copy():
    model = load("(float[] x) => (float[] y)", "y = RandomUniformLike<seed=1.0>(x)")
    parts = [model(np.zeros(shape, np.float32)).ravel() for shape in (4, (2, 3), 0, 2)]
    assert np.array_equal(np.concatenate(parts), pickle.loads(pickle.dumps(model))(X[:12]))


def test_dropout_in_training_mode():
    body = "y, mask = Dropout<seed=3>(x, ratio, training)"
    y, mask = load("(float[n] x) => (float[] y, bool[] mask)", body, ratio=np.float32(0.75), training=True)(
        X + 1
    )
    assert np.array_equal(y, 4 * mask) and abs(mask.mean() - 0.25) < 0.02
