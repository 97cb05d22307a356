"""Losses, softmax and linear layers against float64."""

import numpy as np
import oracles
import pytest
from arrays import assert_same_bits, assert_within, bound_for, each_dtype, each_layout, memory_order, normal
from cases import each_isa

import fastnorm as fn
from fastnorm import nn

LABELS = np.random.default_rng(0).integers(5, size=(3, 7, 9, 6))
WEIGHT = 1 + normal(5) ** 2


def assert_accurate(found, exact, dtype):
    found = np.asarray(found)
    assert found.dtype == dtype
    assert_within(found, exact, 3 * bound_for(exact, found.dtype))


@each_dtype
@each_layout
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.3])
@pytest.mark.parametrize("batch", [1, 3])
def test_cross_entropy(dtype, layout, reduction, smoothing, batch):
    x, options = (
        layout(normal((batch, 5, 7, 9, 6), dtype)),
        {"reduction": reduction, "label_smoothing": smoothing},
    )
    shares = fn.softmax(normal(x.shape, seed="shares"), 1)
    for target, weight in [
        (LABELS[:batch], None),
        (LABELS[:batch].astype(np.uint8), WEIGHT),
        (shares, WEIGHT),
    ]:
        exact = oracles.cross_entropy(x, target, 1 if weight is None else weight.astype(float), 2, **options)
        layer = nn.CrossEntropyLoss(weight, ignore_index=2, **options)
        for _ in each_isa():
            assert_accurate(layer(x, target), exact, dtype)
        assert_accurate(fn.compile(layer)(x, target), exact, dtype)
        assert_same_bits(np.asarray(fn.compile(layer, True)(x, target)), np.asarray(layer(x, target)))


def test_cross_entropy_of_extreme_logits():
    x = fn.Tensor(np.float32([[1e30, -1e30, -np.inf], [1e30, 1e30, 0]]), requires_grad=True)
    loss = fn.cross_entropy(x, [0, 1], reduction="none")
    loss.sum().backward()
    assert_within(loss.numpy(), np.log([1, 2]), 1e-7)
    assert x.grad.tolist() == [[0, 0, 0], [0.5, -0.5, 0]]
    assert fn.cross_entropy(np.zeros(4), 3) == np.log(4)


@pytest.mark.parametrize("weight", [None, WEIGHT])
@pytest.mark.parametrize("batch", [0, 2])
def test_a_mean_over_no_labels_is_nan_and_has_no_gradient(batch, weight):
    x = fn.Tensor(normal((batch, 5)), requires_grad=True)
    loss = fn.cross_entropy(x, np.full(batch, -100), weight)
    loss.backward()
    assert np.isnan(loss.item()) and x.grad.shape == x.shape and not x.grad.numpy().any()


@pytest.mark.parametrize("label", [5, -1, -5, 2**40])
@pytest.mark.parametrize(
    "call", [fn.cross_entropy, fn.compile(fn.cross_entropy), fn.compile(fn.cross_entropy, True)]
)
def test_a_label_out_of_range(call, label):
    with pytest.raises(IndexError):
        call(normal((2, 5)), np.array([0, label]))


@each_dtype
def test_the_losses_of_each_element(dtype):
    x, target = normal((40, 70, 5), dtype) * dtype.type(4), (normal((40, 70, 5), seed="t") > 0).astype(dtype)
    p, wide, t = nn.Sigmoid()(normal(x.shape, dtype)), x.astype(float), target.astype(float)
    assert_accurate(nn.MSELoss()(x, target), np.mean((wide - t) ** 2), dtype)
    exact = -WEIGHT * (t * np.log(p.astype(float)) + (1 - t) * np.log1p(-p.astype(float)))
    assert_accurate(nn.BCELoss(WEIGHT, reduce=False)(p, target), exact, dtype)
    exact = WEIGHT * t * np.logaddexp(0, -wide) + (1 - t) * np.logaddexp(0, wide)
    assert_accurate(nn.BCEWithLogitsLoss(pos_weight=WEIGHT)(x, target > 0), exact.mean(), dtype)


def test_binary_cross_entropy_at_its_ends():
    assert fn.binary_cross_entropy([0.0, 1, 0, 1], [0, 1, 1, 0], reduction="none").tolist() == [
        0,
        0,
        100,
        100,
    ]
    found = fn.binary_cross_entropy_with_logits(np.float32([-40, 1e30]), [0, 0], reduction="none")
    np.testing.assert_allclose(found, [np.exp(-40), 1e30], 1e-6)


@each_dtype
@each_layout
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_softmax_and_its_logarithm(dtype, layout, axis):
    x = layout(normal((3, 37, 5, 21), dtype) * dtype.type(8))
    for function, exact in [(fn.log_softmax, log := oracles.log_softmax(x, axis)), (fn.softmax, np.exp(log))]:
        assert_accurate(found := function(x, axis), exact, dtype)
        assert memory_order(found) == memory_order(x)


@each_dtype
@pytest.mark.parametrize("shape", [(33,), (2, 0, 33), (1,) * 9 + (3, 33), (4, 0)])
def test_linear(dtype, shape):
    x, weight, bias = normal(shape, dtype), normal((19, shape[-1]), float) / 8, normal(19)
    assert_accurate(fn.linear(x, weight, bias), x.astype(float) @ weight.T + bias, dtype)
    fn.linear(tensor := fn.Tensor(x, requires_grad=True), weight, bias).sum().backward()
    assert_accurate(tensor.grad.numpy(), np.broadcast_to(weight.sum(0), shape), dtype)


CALLS = {
    "softmax": fn.softmax,
    "log_softmax": fn.log_softmax,
    "linear": lambda x, **out: fn.linear(x, x, **out),
    "attention": lambda x, **out: fn.attention(x, x, x, causal=True, **out),
    "mse_loss": lambda x, **out: fn.mse_loss(x, x[::-1], reduction="none", **out),
}


@pytest.mark.parametrize("name", CALLS)
def test_any_input_and_out(name):
    call, x = CALLS[name], normal((6, 6))
    expected = call(x)
    unaligned = np.frombuffer(b" " + x.tobytes(), x.dtype, offset=1).reshape(x.shape)
    for variant in (x.astype(">f4"), unaligned, np.repeat(x, 2, 1)[:, ::2], fn.Tensor(x.astype(">f4"))):
        assert_within(np.asarray(call(variant)), expected, 1e-6)
    for out in (x.copy(), fn.Tensor(x)):
        assert call(out, out=out) is out
        assert_same_bits(np.asarray(out), expected)
    assert call(np.eye(6, dtype=np.uint8)).dtype == np.float32 and call(x[:0, :1]).size == 0
    for wrap in (np.asarray, fn.Tensor):
        with pytest.raises(ValueError, match=f"{name}: out must have shape"):
            call(x, out=wrap(np.empty(6, np.float32)))
        with pytest.raises(TypeError, match=f"{name}: out must have dtype"):
            call(x, out=wrap(np.empty((6, 6))))


X = np.zeros((2, 5), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: fn.cross_entropy(X, [0, 1, 2]), ValueError, "target must be"),
        (lambda: fn.cross_entropy(X, [0.0, 1.0]), TypeError, "integer labels"),
        (lambda: fn.cross_entropy(X, [0, 1], [1, 2]), ValueError, "weight must have shape"),
        (lambda: fn.cross_entropy(X, [0, 1], label_smoothing=2), ValueError, "label_smoothing"),
        (lambda: fn.cross_entropy(X[:, :0], [0, 1]), ValueError, "no classes"),
        (lambda: fn.mse_loss(X, X[0]), ValueError, "target must have shape"),
        (lambda: fn.mse_loss(X, X, reduction="max"), ValueError, "reduction"),
        (lambda: fn.binary_cross_entropy(X + 2, X), ValueError, "probabilities"),
        (lambda: fn.binary_cross_entropy_with_logits(X, X, pos_weight=[1, 2]), ValueError, "pos_weight"),
        (lambda: fn.softmax(X, 2), ValueError, "axis"),
        (lambda: fn.log_softmax(X.astype(complex)), TypeError, "x must hold"),
        (lambda: fn.linear(X, X.T), ValueError, "features"),
        (lambda: fn.linear(X, X, X[0]), ValueError, "bias"),
        (lambda: fn.attention(X, X, X.T), ValueError, "shapes"),
        (lambda: fn.attention(X, X, X, [0, 1]), TypeError, "bools or floats"),
        (lambda: fn.attention(X, X, X, X), ValueError, "mask must broadcast"),
    ],
)
def test_bad_arguments(call, error, words):
    with pytest.raises(error, match=words):
        call()


@pytest.mark.parametrize("wrong", [np.uint8([0, 255]), [-1, 1], np.float16([np.nan, 2])])
def test_binary_cross_entropy_takes_only_probabilities(wrong):
    with pytest.raises(ValueError, match="target must hold probabilities"):
        fn.binary_cross_entropy([0.5, 0.5], wrong)
    with pytest.raises(ValueError, match="x must hold probabilities"):
        fn.binary_cross_entropy(wrong, [0, 1])
