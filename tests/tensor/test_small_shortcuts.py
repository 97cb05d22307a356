"""The shortcuts for a small Tensor's variance and concatenation have NumPy's bits and errors."""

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
