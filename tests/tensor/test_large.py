"""Tensors large enough for the threaded kernels, and for the tape to save a norm's statistics."""

import numpy as np
import oracles
import pytest
from arrays import (
    DTYPES,
    FLOAT32,
    FLOAT64,
    assert_same_bits,
    assert_within,
    channels_last,
    each_layout,
    normal,
)
from cases import each_isa
from ml_dtypes import finfo
from scipy import special

import fastnorm as fn
from fastnorm.launch.elementwise import large_arrays

SHAPE = (3, 12, 64, 61)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_layout
@np.errstate(all="ignore")
def test_numpys_bits_and_memory_order(dtype, layout):
    x = layout(normal(SHAPE, dtype))
    x[0, 0, 0, :6] = 0, -0.0, np.inf, -np.inf, finfo(dtype).tiny / 4, finfo(dtype).max
    others = [
        x[::-1].copy("K"),
        channels_last(x[::-1]),
        x[:1, :, :1, :1] + 1,
        x[1, 1].T.copy().T,
        x[1, 1, 1],
        3,
    ]
    calls = [
        *(ufunc for ufunc in large_arrays.ARITHMETIC - {np.sqrt} if ufunc.nin == 1),
        lambda a: np.sqrt(abs(a)),
        *(
            lambda a, ufunc=ufunc, b=b: ufunc(b, a[...])
            for ufunc in large_arrays.ARITHMETIC | large_arrays.COMPARISONS
            for b in others * (ufunc.nin - 1)
        ),
        *(lambda a, b=b: np.where(a > 0, b, a) for b in others),
        lambda a: a.max((0, 2)),
        lambda a: a.min(1),
        *[lambda a: (a * 0.0)[1:].max(-1)] * (dtype.itemsize > 2),
        *(lambda a, to=to: a.astype(to) for to in DTYPES),
        lambda a: a.swapaxes(1, 3).reshape(3, -1),
        lambda a: a.reshape(36, -1)[np.arange(-30, 30)],
        lambda a: (a > 0).sum(1),
    ]
    for number, call in enumerate(calls):
        found, expected = call(fn.Tensor(x)).numpy(), call(x)
        assert found.strides == expected.strides, number
        assert_same_bits(*(np.where(expected != expected, 1, array) for array in (found, expected)), number)


# Each takes values from 0.5 to 1.5.
ROUNDED = {
    **{ufunc.__name__: ufunc for ufunc in (np.exp, np.expm1, np.log, np.log1p, np.tanh, np.sin, np.cos)},
    "erf": special.erf,
    "expit": special.expit,
    "cube": lambda a: a**3,
    "root": lambda a: np.power(a, 0.5),
    "power": lambda a: a ** a[0],
    "maximum": lambda a: np.maximum(a, a[0, 0]),
    "clip": lambda a: a.clip(0.75, 1.25),
    "sum": lambda a: (a / 64).sum(),
    "sum of columns": lambda a: a.sum((0, 2)),
    "mean": lambda a: a.mean(-1),
    "var": lambda a: a.var((1, 2), ddof=1),
    "std": lambda a: a.std(2),
    "prod": lambda a: a.prod(0),
    "max": lambda a: a.max(2),
    "cumsum": lambda a: a.cumsum(2),
    "slice": lambda a: a[:, 1::2],
    "rows": lambda a: a.reshape(-1, 61)[np.arange(-2000, 2000) // 250],
}


def tolerance(dtype):
    return max(4 * float(finfo(dtype).eps), 1e-13)


def near_one(dtype):
    return np.random.default_rng(0).uniform(0.5, 1.5, SHAPE).astype(dtype)


def with_gradient(function, x):
    tensor = fn.Tensor(x, requires_grad=True)
    result = function(tensor)
    result.backward(1 + np.arange(result.size).reshape(result.shape) % 3)
    return result.numpy(), tensor.grad.numpy()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ROUNDED)
def test_results_and_gradients_are_accurate(name, dtype, monkeypatch):
    function, x = ROUNDED[name], channels_last(near_one(dtype))
    result, grad = with_gradient(function, x)
    assert (result.dtype, grad.dtype) == (function(fn.Tensor(x[:2, :2, :3])).dtype, dtype)
    exact = function(x.astype(float))
    assert_within(result, exact, tolerance(dtype) * abs(exact))
    monkeypatch.setattr(large_arrays, "MANY", 1 << 40)
    _, exact = with_gradient(function, x.astype(float))
    assert_within(grad, exact, 2 * tolerance(dtype) * abs(exact).max())


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("kind", [np.asarray, fn.Tensor])
def test_an_exact_plan_keeps_the_bits_on_any_threads(kind, dtype):
    def everything(a):
        return [*(function(a) for function in ROUNDED.values()), np.maximum(0, a * -0.0)]

    x = kind(near_one(dtype))
    fn.set_num_threads(1)
    expected = everything(x)
    fn.set_num_threads(3)
    for number, found in enumerate(fn.compile(everything, exact=True)(x)):
        assert_same_bits(np.asarray(found), np.asarray(expected[number]), number)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_positions_of_extremes(dtype):
    x = normal(SHAPE, dtype)
    for axis in range(x.ndim):
        assert np.array_equal(fn.Tensor(x).argmax(axis).numpy(), x.argmax(axis))
        assert np.array_equal(fn.Tensor(x).argmin(axis).numpy(), x.argmin(axis))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@each_layout
def test_a_loss_is_summed_in_one_pass(dtype, layout):
    x, target = layout(normal(SHAPE, dtype)), normal(SHAPE, dtype, "target")
    for first in (x, x[:, :, ::2, 1:], np.broadcast_to(x[:1, :, :, :1], SHAPE)):
        second = target[tuple(map(slice, first.shape))]
        exact = np.mean(np.square(first.astype(float) - second.astype(float)))
        fn.set_num_threads(1)
        found = fn.mse_loss(first, second)
        assert_within(np.asarray(found), exact, tolerance(dtype) * exact)
        fn.set_num_threads(3)
        assert fn.mse_loss(first, second) == found


def test_an_update_that_reads_its_own_memory():
    x = normal((400, 400))
    t = fn.Tensor(x) + 0
    t *= t
    t -= t.T
    t += t[0]
    assert_same_bits(t.numpy(), (y := x * x - (x * x).T) + y[0])


NORMS = [
    ("layer_norm", {"axis": (2, 3)}, SHAPE[2:]),
    ("rms_norm", {"axis": (1, 3)}, (12, 61)),
    ("group_norm", {"num_groups": 3}, (12,)),
    ("instance_norm", {}, (12,)),
]


@each_layout
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (3, 10), (1, 1e5), (1e30, 0)])
@pytest.mark.parametrize(("name", "options", "weight_shape"), NORMS)
def test_a_norms_gradient_from_saved_statistics(layout, scale, shift, name, options, weight_shape):
    spreads = 1 + np.arange(36, dtype=FLOAT32).reshape(3, 12, 1, 1) / 9
    x, grad = layout(normal(SHAPE) * spreads * scale + shift), normal(SHAPE, seed="grad")
    weight, function = normal(weight_shape), getattr(fn, name)
    exact = getattr(oracles, f"{name}_backward")(grad, x, weight=weight, **options)
    for isa in each_isa():
        tensors = fn.Tensor(x, True), fn.Tensor(weight, True)
        result = function(tensors[0], weight=tensors[1], **options)
        assert_same_bits(result.numpy(), function(x, weight=weight, **options))
        assert result._source[0].saved is not None
        result.backward(grad)
        for tensor, expected in zip(tensors, exact):
            assert_within(tensor.grad.numpy(), expected, 1e-5 * abs(expected).max(), isa)


@pytest.mark.parametrize("equation", ["bij,bjk->bki", "bij,bjk,bk->i", "...ij,...jk", "bij,bkk->bk"])
def test_einsum_by_products(equation):
    shapes = [(1, 40, 32), (3, 32, 32), (3, 32)][: equation.count(",") + 1]
    arrays = [normal(shape, FLOAT64, seed) for seed, shape in enumerate(shapes)]
    tensors, exact = [fn.Tensor(array, True) for array in arrays], np.einsum(equation, *arrays)
    (result := np.einsum(equation, *tensors)).backward(seed := normal(exact.shape, FLOAT64))
    assert_within(result.numpy(), exact, 1e-10)
    for place, tensor in enumerate(tensors):
        direction = normal(tensor.shape, FLOAT64, "direction")
        slope = np.sum(np.einsum(equation, *arrays[:place], direction, *arrays[place + 1 :]) * seed)
        assert np.sum(tensor.grad.numpy() * direction) == pytest.approx(slope)
