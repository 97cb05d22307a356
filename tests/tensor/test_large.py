"""Tensors large enough for the threaded kernels, and for the tape to save a norm's statistics."""

import numpy as np
import oracles
import pytest
from arrays import FLOAT32, FLOAT64, assert_same_bits, assert_within, channels_last, each_layout, normal
from cases import each_isa

import fastnorm as fn
from fastnorm.launch.elementwise import large_arrays

SHAPE = (3, 12, 64, 61)


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@each_layout
@np.errstate(all="ignore")
def test_numpys_bits_and_memory_order(dtype, layout):
    x = layout(normal(SHAPE, dtype))
    x[0, 0, 0, :6] = 0, -0.0, np.inf, -np.inf, np.finfo(dtype).tiny / 4, np.finfo(dtype).max
    others = [
        x[::-1].copy("K"),
        channels_last(x[::-1]),
        x[:1, :, :1, :1] + 1,
        x[1, 1].T.copy().T,
        x[1, 1, 1],
        3,
    ]
    calls = [
        *(one for one in large_arrays.ARITHMETIC - {np.sqrt} if one.nin == 1),
        lambda a: np.sqrt(abs(a)),
        *(
            lambda a, ufunc=ufunc, b=b: ufunc(b, a[...])
            for ufunc in large_arrays.ARITHMETIC | large_arrays.COMPARISONS
            for b in others * (ufunc.nin - 1)
        ),
        *(lambda a, b=b: np.where(a > 0, b, a) for b in others),
        lambda a: a.max((0, 2)),
        lambda a: a.min(1),
        lambda a: (a * 0.0)[1:].max(-1),
        lambda a: (a > 0).sum(1),
    ]
    for number, call in enumerate(calls):
        found, expected = call(fn.Tensor(x)).numpy(), call(x)
        assert found.strides == expected.strides, number
        assert_same_bits(*(np.where(expected != expected, 1, one) for one in (found, expected)), number)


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
        if shift == 0:
            assert (result._source[0].saved is not None) == (scale == 1)
        result.backward(grad)
        for tensor, expected in zip(tensors, exact):
            assert_within(tensor.grad.numpy(), expected, 1e-5 * abs(expected).max(), isa)


@pytest.mark.parametrize("equation", ["bij,bjk->bki", "bij,bjk,bk->i", "...ij,...jk", "bij,bkk->bk"])
def test_einsum_by_products(equation):
    shapes = [(1, 40, 32), (3, 32, 32), (3, 32)][: equation.count(",") + 1]
    arrays = [normal(shape, FLOAT64, seed) for seed, shape in enumerate(shapes)]
    tensors, exact = [fn.Tensor(one, True) for one in arrays], np.einsum(equation, *arrays)
    (result := np.einsum(equation, *tensors)).backward(seed := normal(exact.shape, FLOAT64))
    assert_within(result.numpy(), exact, 1e-10)
    for place, tensor in enumerate(tensors):
        direction = normal(tensor.shape, FLOAT64, "direction")
        slope = np.sum(np.einsum(equation, *arrays[:place], direction, *arrays[place + 1 :]) * seed)
        assert np.sum(tensor.grad.numpy() * direction) == pytest.approx(slope)
