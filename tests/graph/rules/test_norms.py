"""Norms written out are found in every ordinary spelling, and near misses are left alone."""

import itertools

import numpy as np
import pytest
from arrays import FLOAT16, FLOAT64, normal
from plans import assert_close, checked_plan, refusals, steps

import fastnorm as fn

EPS = 1e-5
# Square, so that a statistic along the wrong axis still broadcasts.
N = 6
X, CUBE, W, B = normal((N, N)), normal((N,) * 4), normal(N, seed="w"), normal(N, seed="b")

MEANS = [
    lambda v, axes, count: v.mean(axes, keepdims=True),
    lambda v, axes, count: np.sum(v, axes, keepdims=True) / count,
    lambda v, axes, count: np.expand_dims((1 / count) * v.sum(axes), axes),
]
SQUARES = [lambda c: c**2, np.square, lambda c: c * c, lambda c: np.power(c, 2)]
DIVISIONS = [
    lambda c, v, w: c / np.sqrt(v + EPS) * w,
    lambda c, v, w: w * c / (EPS + v) ** 0.5,
    lambda c, v, w: w * (c * (1 / np.sqrt(v + EPS))),
    lambda c, v, w: np.reciprocal(np.sqrt(v + EPS)) * (c * w),
    lambda c, v, w: c * (v + EPS) ** -0.5 * w,
    lambda c, v, w: c * (w / np.sqrt(v + EPS)),
]
KINDS = {
    "layer_norm": ((3,), (N,)),
    "rms_norm": ((3,), (N,)),
    "batch_norm_train": ((0, 2, 3), (N, 1, 1)),
    "instance_norm": ((2, 3), (1, N, 1, 1)),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("divide", DIVISIONS)
def test_every_spelling_becomes_one_step(kind, divide):
    axes, shape = KINDS[kind]
    for mean, square in itertools.product(MEANS, SQUARES + [None] * (kind != "rms_norm")):

        def norm(x, w, b, mean=mean, square=square):
            def centred():
                return x if kind == "rms_norm" else x - mean(x, axes, N ** len(axes))

            var = mean(square(centred()), axes, N ** len(axes)) if square else x.var(axes, keepdims=True)
            scaled = divide(centred(), var, w.reshape(shape))
            return scaled if kind == "rms_norm" else b.reshape(shape) + scaled

        text = checked_plan(norm, CUBE, W, B)
        assert steps(text) == [kind] and not refusals(text), text


def standard(x, axis=-1):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + EPS)


def per_channel(p):
    return p[None, :, None, None]


def grouped(x, w, b):
    return standard(x.reshape(N, 2, 3, N, N), (2, 3, 4)).reshape(x.shape) * per_channel(w) + per_channel(b)


def inference(x, w, b):
    return (x - per_channel(b)) / per_channel(np.sqrt(w * w + EPS)) * per_channel(w) + per_channel(b)


def residual(x, w, b):
    total = x + x[::-1]
    return standard(total) * w + b, total


FOUND = {
    "bare": (lambda x, w, b: standard(x), ["layer_norm"]),
    "bias alone": (lambda x, w, b: standard(x) + b, ["layer_norm"]),
    "constant weights": (lambda x, w, b: (standard(x) * W + B) * 2 + 1, ["layer_norm"]),
    "over channels": (lambda x, w, b: standard(x, 1) * per_channel(w), ["layer_norm"]),
    "over a plane": (lambda x, w, b: standard(x, (2, 3)) * x[0, 0], ["layer_norm"]),
    "over everything": (lambda x, w, b: (x - x.mean()) / np.sqrt(x.var() + EPS), ["layer_norm"]),
    "instance, rank 3": (lambda x, w, b: standard(x[0]) * w[:, None], ["instance_norm"]),
    "batch, rank 2": (
        lambda x, w, b: (x[0, 0] - x[0, 0].mean(0)) / np.sqrt(x[0, 0].var(0) + EPS) * w,
        ["batch_norm_train"],
    ),
    "batch, NHWC": (lambda x, w, b: np.maximum(standard(x, (0, 1, 2)) * w + b, 0), ["batch_norm_train"]),
    "group": (grouped, ["group_norm"]),
    "group, flat": (lambda x, w, b: standard(x.reshape(N, 3, -1)).reshape(x.shape), ["group_norm"]),
    "group, NHWC": (
        lambda x, w, b: standard(x.reshape(N, N, N, 2, 3), (1, 2, 4)).reshape(x.shape) * w,
        ["group_norm"],
    ),
    "group, weights in the view": (
        lambda x, w, b: (
            standard(x.reshape(N, 2, 3, N, N), (2, 3, 4)) * w.reshape(2, 3, 1, 1) + b.reshape(2, 3, 1, 1)
        ).reshape(x.shape),
        ["group_norm"],
    ),
    "group, a row each": (
        lambda x, w, b: standard(x.reshape(N * 2, -1)).reshape(x.shape) * per_channel(w) + per_channel(b),
        ["group_norm"],
    ),
    "group, flat pixels": (
        lambda x, w, b: standard(x.reshape(N, 2, -1)).reshape(N, N, -1) * w[:, None],
        ["group_norm"],
    ),
    "group, after a reshape": (
        lambda x, w, b: grouped(np.exp(x.ravel()).reshape(x.shape), w, b),
        ["exp", "group_norm"],
    ),
    "rows, not groups": (lambda x, w, b: standard(x.reshape(-1, N)).reshape(x.shape), ["layer_norm"]),
    "deviation squared": (
        lambda x, w, b: centred(x) / np.sqrt(x.std(-1, keepdims=True) ** 2 + EPS),
        ["layer_norm"],
    ),
    "mean less x": (
        lambda x, w, b: (
            centred(x) / np.sqrt(((x.mean(-1, keepdims=True) - x) ** 2).mean(-1, keepdims=True) + EPS)
        ),
        ["layer_norm"],
    ),
    "magnitude squared": (
        lambda x, w, b: x / np.sqrt((abs(x) ** 2).mean(-1, keepdims=True) + EPS),
        ["rms_norm"],
    ),
    "GELU, factored": (
        lambda x, w, b: 0.5 * x * (1 + np.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))),
        ["gelu_tanh"],
    ),
    "inference": (inference, ["multiply", "batch_norm"]),
    "inference, gain first": (
        lambda x, w, b: (x - per_channel(w)) * per_channel(b / np.sqrt(w * w + EPS)),
        ["multiply", "batch_norm"],
    ),
    "constant statistics": (lambda x, w, b: inference(x, W, B), ["channel_norm"]),
    "residual": (residual, ["add_layer_norm"]),
    "residual, RMS": (lambda x, w, b: fn.rms_norm(x + x.T, w), ["add_rms_norm"]),
    "twice": (lambda x, w, b: standard(standard(x) * w, 0), ["layer_norm"] * 2),
}


@pytest.mark.parametrize("name", FOUND)
def test_the_most_specific_norm_is_found(name):
    function, expected = FOUND[name]
    text = checked_plan(function, CUBE, W, B)
    assert steps(text) == expected and not refusals(text), text


def test_an_exact_plan_still_fuses_channel_norm():
    text = fn.compile(lambda x: np.maximum(inference(x, W, B), 0), exact=True).explain(CUBE)
    assert steps(text) == ["channel_norm"] and "relu" in text
    assert "norm" not in fn.compile(standard, exact=True).explain(X)


@pytest.mark.parametrize(
    ("axes", "kind"),
    [((0, 2, 3), "batch_norm_train"), ((3,), "layer_norm"), ((1,), "layer_norm"), ((2, 3), "instance_norm")],
)
@pytest.mark.parametrize("x", [CUBE, CUBE.transpose(3, 0, 2, 1)], ids=["dense", "transposed"])
def test_the_fused_step_supplies_the_mean_and_the_variance(axes, kind, x):
    def norm(x):
        mean, var = x.mean(axes), x.var(axes)
        running = 0.9 + 0.1 * var
        return (x - np.expand_dims(mean, axes)) / np.sqrt(np.expand_dims(var, axes) + EPS) * 2, mean, running

    assert steps(checked_plan(norm, x)) == [kind, "multiply+add"]


def test_a_weight_made_from_the_statistics_makes_no_cycle():
    def norm(x):
        return standard(x, 0) * np.exp(x.mean(0, keepdims=True))

    assert steps(checked_plan(norm, X)) == ["batch_norm_train", "exp", "multiply"]
    assert "add_layer_norm" not in checked_plan(lambda x: fn.layer_norm(x + x.T, (x + x.T)[0]), X)


def centred(x):
    return x - x.mean(-1, keepdims=True)


def root(x, **options):
    return np.sqrt(x.var(-1, keepdims=True, **options) + EPS)


NEAR_MISSES = [
    ("divisor is not the element count", lambda x, w: centred(x) / root(x, ddof=1)),
    ("divisor is not the element count", lambda x, w: (x - x.sum(-1, keepdims=True) / (N + 1)) / root(x)),
    ("divisor is not the element count", lambda x, w: (x - x.sum(-1, keepdims=True) * 0.17) / root(x)),
    (
        "divisor is not the element count",
        lambda x, w: x / np.sqrt((x * x).sum(-1, keepdims=True) / (N - 1) + EPS),
    ),
    ("same centred input", lambda x, w: centred(x) / root(x * 2)),
    ("same centred input", lambda x, w: centred(x) / np.sqrt((x * x).mean(-1, keepdims=True) + EPS)),
    ("different axes", lambda x, w: centred(x) / np.sqrt(x.var(0, keepdims=True) + EPS)),
    ("outside the root", lambda x, w: centred(x) / (x.std(-1, keepdims=True) + 0.1)),
    ("no eps", lambda x, w: centred(x) / x.std(-1, keepdims=True)),
    ("not a constant scalar", lambda x, w: centred(x) / np.sqrt(x.var(-1, keepdims=True) + abs(w[0]))),
    ("not a constant scalar", lambda x, w: centred(x) / np.sqrt(x.var(-1, keepdims=True) + abs(W)[:, None])),
    ("not positive", lambda x, w: centred(x) / np.sqrt(x.var(-1, keepdims=True) + -0.01)),
    ("mean is broadcast along the wrong axis", lambda x, w: (x - x.mean(-1)) / root(x)),
    ("variance is broadcast along the wrong axis", lambda x, w: centred(x) / np.sqrt(x.var(-1) + EPS)),
    ("variance is broadcast along the wrong axis", lambda x, w: x / np.sqrt((x * x).mean(-1) + EPS)),
    ("along different axes", lambda x, w: (x - w) / np.sqrt(w * w + EPS)[:, None]),
    ("subtract is returned or used outside", lambda x, w: (centred(x) / root(x), centred(x))),
    ("sqrt is returned or used outside", lambda x, w: centred(x) / root(x) + root(x)),
]


@pytest.mark.parametrize(("reason", "function"), NEAR_MISSES, ids=[reason for reason, _ in NEAR_MISSES])
def test_a_near_miss_is_left_alone_and_explained(reason, function):
    text = checked_plan(function, X, W)
    assert not any("norm" in step for step in steps(text)) and reason in refusals(text), text


@pytest.mark.parametrize(
    ("reason", "function"),
    [
        ("wrong axis", lambda x, w: standard(x) * w[:, None]),
        ("float64", lambda x, w: standard(x) * np.float64(W)),
    ],
)
def test_a_weight_that_does_not_fit_stays_outside(reason, function):
    text = checked_plan(function, X, W)
    assert text.startswith("layer_norm") and "multiply" in text and reason in refusals(text)


def test_result_dtypes_are_numpys():
    for x in (X.astype(FLOAT16), X.astype(FLOAT64), (X * 9).astype(np.int32)):
        checked_plan(lambda x: standard(x) * W, x, tolerance=5e-3)
    assert "layer_norm" in checked_plan(
        lambda x: centred(x) / np.sqrt(x.var(-1, keepdims=True) + np.float64(EPS)), X
    )


def test_a_scalar_of_higher_rank_still_broadcasts_the_result():
    eps = np.full((1, 1, 1), EPS, np.float32)
    assert_close(
        fn.compile(lambda x: centred(x) / np.sqrt(x.var(-1, keepdims=True) + eps))(X), standard(X)[None]
    )


def test_a_found_norm_is_right_where_numpy_overflows():
    assert_close(fn.compile(standard)(np.float32([1e30, -1e30])), np.float32([1, -1]))


def test_statistics_may_be_taken_in_a_wider_dtype():
    def layer(x, dtype=np.float32):
        return (x - x.mean(-1, dtype, keepdims=True)) / np.sqrt(x.var(-1, dtype, keepdims=True) + EPS)

    def rms(x):
        return x / np.sqrt((x.astype(np.float32) ** 2).mean(-1, keepdims=True) + EPS)

    assert steps(checked_plan(layer, X.astype(FLOAT16))) == ["astype", "layer_norm"]
    assert steps(checked_plan(rms, X.astype(FLOAT16))) == ["astype", "rms_norm"]
    assert "layer_norm" not in fn.compile(layer).explain(X, FLOAT16)
