"""The shortcuts for a small Tensor's arithmetic, variance and concatenation have NumPy's bits and errors."""

import numpy as np
import pytest
from arrays import FLOAT32, FLOAT64, assert_same_bits, each_dtype, normal

import fastnorm as fn


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 2)], ids=str)
@pytest.mark.parametrize("options", [{}, {"ddof": 1, "keepdims": True}, {"ddof": 0.5}], ids=str)
def test_variance(dtype, axis, options):
    for x in (normal((3, 4, 19), dtype) + 1000, normal((7, 3, 10), dtype).T[::-1, :, ::2]):
        assert_same_bits(fn.Tensor(x).var(axis, **options).numpy(), np.asarray(x.var(axis, **options)))
    with pytest.raises(np.exceptions.AxisError):
        fn.Tensor(x).var(3)


@each_dtype
def test_concatenation(dtype):
    arrays = normal((3, 4), dtype), normal((5, 3), dtype).T
    parts = [fn.Tensor(array) for array in arrays]
    for joined in (np.concatenate(parts, 1), np.concatenate(tuple(parts), axis=-1)):
        assert_same_bits(joined.numpy(), np.concatenate(arrays, 1))
    with pytest.raises(ValueError):
        np.concatenate(parts)
    parts[0].requires_grad = True
    np.concatenate(parts, 1).sum().backward()
    assert (parts[0].grad.numpy() == 1).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_variance_of_rows_of_every_length(dtype):
    for length in range(2, 140):
        x = (normal((255 // length, length), np.dtype(float)) * 3 + 100).astype(dtype)
        for options in ({}, {"ddof": 1, "keepdims": True}):
            assert_same_bits(fn.Tensor(x).var(-1, **options).numpy(), x.var(-1, **options), length)
    with pytest.warns(RuntimeWarning, match="overflow"):
        fn.Tensor(np.array([1, -1], dtype) * np.finfo(dtype).max).var(0)


@pytest.mark.parametrize("axis", [0, 1, 2, -3])
def test_concatenation_of_unequal_parts(axis):
    arrays = [np.take(normal((3, 4, 5)), range(length), axis) for length in (2, 0, 1, 3)]
    assert_same_bits(np.concatenate([*map(fn.Tensor, arrays)], axis).numpy(), np.concatenate(arrays, axis))


@each_dtype
@pytest.mark.parametrize("number", [3, 0.1], ids=str)
def test_arithmetic_with_a_number(dtype, number):
    x = normal((2, 16), dtype)
    for formula in (lambda a: a * number, lambda a: number - a, lambda a: number / a, lambda a: a**2):
        tensor = fn.Tensor(x, requires_grad=True)
        assert_same_bits((result := formula(tensor)).numpy(), formula(x))
        result.sum().backward()
        wide = x.astype(FLOAT64)
        slope = (formula(wide + 1e-7) - formula(wide - 1e-7)) / 2e-7
        assert tensor.grad.dtype == dtype
        np.testing.assert_allclose(tensor.grad.numpy().astype(FLOAT64), slope, 0.03)
    with pytest.raises(ValueError):
        fn.Tensor(x) @ number
