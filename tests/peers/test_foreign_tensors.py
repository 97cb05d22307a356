"""PyTorch's and JAX's arrays as arguments, indices and sources of Tensors."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from arrays import BFLOAT16

import fastnorm as fn


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_pytorch_tensor_is_traced(dtype):
    a, doubled = torch.ones(3, dtype=dtype), fn.compile(lambda x: x + x)
    doubled(a)
    a += 1
    assert doubled(a).tolist() == [4, 4, 4]


@pytest.mark.parametrize("library", [torch, jnp])
def test_bfloat16_comes_in_and_goes_out(library):
    t = fn.Tensor(library.asarray([[1.5, -2], [3, 2.0**100]], dtype=library.bfloat16).T)
    assert (t.dtype, t.tolist()) == (BFLOAT16, [[1.5, 3], [-2, 2.0**100]])
    back = library.from_dlpack(t)
    assert (back.dtype, back.tolist()) == (library.bfloat16, t.tolist())


def test_negative_strides_are_refused_without_a_copy():
    with pytest.raises(BufferError):
        torch.from_dlpack(fn.Tensor(np.ones(3))[::-1], copy=False)


@pytest.mark.parametrize("index", [[2, 0], 1, [True, False, True]])
def test_a_pytorch_tensor_is_an_index(index):
    x = np.arange(6.0).reshape(3, 2)
    t = fn.Tensor(x)
    assert t[torch.tensor(index)].tolist() == x[index].tolist()
    t[torch.tensor(index)] = x[index] = -1
    assert t.tolist() == x.tolist()
