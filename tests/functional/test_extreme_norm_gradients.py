"""The norms' gradients where x or the incoming gradient lies near the ends of its dtype."""

import os

import ml_dtypes
import numpy as np
import oracles
import pytest
from arrays import FLOAT64, assert_same_bits, assert_within, compute_type, each_dtype, last_place, normal
from cases import ARRANGEMENTS, each_isa

import fastnorm as fn

SEED, ROUNDS = (int(os.environ.get(f"FASTNORM_TEST_{name}", 1)) for name in ("SEED", "ROUNDS"))


def hostile_rows(dtype, z):
    info = ml_dtypes.finfo(dtype)
    big, step, tiny = float(info.max), float(info.eps), float(info.tiny)
    return {
        "ordinary": z,
        "squares overflow": z * big**0.6,
        "differences overflow": np.where(z > 0.9, big, -big * (1 + z * z) / 2),
        "far from zero": z * 4 + 1 / step,
        "huge and close": big / 2 * (1 + 8 * step * z),
        "squares vanish": z * tiny**0.6,
        "subnormal": z * tiny / 8,
    }


def assert_gradient(found, exact, magnitude, label):
    """Only where the exact value fits the dtype."""
    found, info = np.asarray(found), ml_dtypes.finfo(found.dtype)
    fits = np.abs(exact) < float(info.max) / 2
    bound = (1e-12 if found.dtype == FLOAT64 else 1e-5) * magnitude + float(info.tiny)
    assert_within(found[fits], exact[fits], bound + last_place(exact[fits], found.dtype), label)


def by_function(name, grad, x, weight, options):
    statistics = fn.batch_norm_train(x, **options)[1:] if name == "batch_norm_train" else ()
    backward = getattr(fn, name.removeprefix("add_").removesuffix("_train") + "_backward")
    return backward(grad, x, *statistics, weight=weight, **options)[:2]


def by_tensor(name, grad, x, weight, options):
    x, weight = fn.Tensor(x, requires_grad=True), fn.Tensor(weight, requires_grad=True)
    residual = {"residual": np.zeros(x.shape, x.dtype)} if name.startswith("add_") else {}
    result = getattr(fn, name)(x, weight=weight, **residual, **options)
    (result[0] if isinstance(result, tuple) else result).backward(grad)
    return x.grad, weight.grad


def by_oracle(name, grad, x, weight, options):
    if name == "batch_norm_train":
        # Rounded statistics are the very trouble, so the batch is taken as one sample's planes.
        grad, x = (np.moveaxis(array, 0, 1)[None] for array in (grad, x))
        dx, dweight, _ = oracles.instance_norm_backward(grad, x, weight, **options)
        return np.moveaxis(dx[0], 0, 1), dweight
    return getattr(oracles, name.removeprefix("add_") + "_backward")(grad, x, weight=weight, **options)[:2]


@pytest.mark.parametrize("arrangement", ARRANGEMENTS, ids=repr)
@each_dtype
@pytest.mark.parametrize("seed", range(SEED, SEED + ROUNDS))
@np.errstate(all="ignore")
def test_every_norm_layout_and_dtype(arrangement, dtype, seed):
    rng, name, info = np.random.default_rng(seed), arrangement.function, ml_dtypes.finfo(dtype)
    for length in (12, 700):
        z, direction = rng.uniform(-1, 1, (2, 3, length))
        unit_grad = arrangement.place(direction.astype(dtype))
        for kind, rows in hostile_rows(dtype, z).items():
            arguments = arrangement.case(rows).arguments(arrangement.place(rows.astype(dtype)))
            x, weight = arguments["x"], arguments["weight"]
            for eps in (1e-5, 1e-100):
                options = arrangement.case(rows).options | {"eps": eps}
                dx, dweight = by_oracle(name, unit_grad, x, weight, options)
                # Gradients are linear in `grad`, and a power of two scales them exactly.
                for scale in (1.0, 2.0 ** (info.maxexp - 1)):
                    grad = (unit_grad.astype(float) * scale).astype(dtype)
                    for isa in each_isa():
                        for way in (by_function, by_tensor):
                            found = way(name, grad, x, weight, options)
                            label = f"{kind}, {length=}, {eps=}, {scale=}, {isa}, {way.__name__}"
                            assert_gradient(found[0], dx * scale, np.abs(dx).max() * scale, label)
                            assert_gradient(found[1], dweight * scale, scale * 1.5, label)


def test_a_variance_that_float32_cannot_hold():
    x, grad = np.float32([[1e20], [-1e20]]), np.float32([[1], [0]])
    for way in (by_function, by_tensor):
        assert way("batch_norm_train", grad, x, np.float32([1]), {})[1].item() == pytest.approx(1)


def test_an_overflow_in_one_row_leaves_the_bits_of_the_others():
    x, grad = normal((4, 300)), normal((4, 300), seed="grad")
    before = fn.layer_norm_backward(grad, x)[0]
    grad[0], grad[1, 0] = 3e38, np.nan
    after = fn.layer_norm_backward(grad, x)[0]
    assert np.isfinite(after[0]).all() and np.isnan(after[1]).all()
    assert_same_bits(after[2:], before[2:])


@pytest.mark.parametrize("rows", [[1e7, 1e7 + 1, 1e7 + 1], [3e38, *[-3e38] * 7]], ids=["close", "apart"])
def test_the_gradient_of_the_batch_variance(rows):
    x = fn.Tensor(np.float32(rows)[:, None], requires_grad=True)
    fn.batch_norm_train(x).var.backward(np.float32([1]))
    exact = x.numpy().astype(float)
    np.testing.assert_allclose(x.grad.numpy(), 2 * (exact - exact.mean()) / len(exact), 1e-6)


@each_dtype
@pytest.mark.parametrize("name", ["batch_norm", "channel_norm"])
def test_given_statistics_near_the_largest_number(name, dtype):
    big, real = float(ml_dtypes.finfo(dtype).max), compute_type(dtype)
    x = np.full((4, 1), big, dtype)
    mean, spread, weight, bias = (fn.Tensor(np.array([number], real), True) for number in (-big, big, 1, 0))
    getattr(fn, name)(x, mean, spread, weight, bias).backward(np.ones_like(x))
    root, power = (big**0.5, 0.5) if name == "batch_norm" else (big, 1)
    dweight = 8 * (big / root)
    found = [tensor.grad.item() for tensor in (mean, spread, weight, bias)]
    np.testing.assert_allclose(found, [-4 / root, -power * dweight / big, dweight, 4], 1e-5)
