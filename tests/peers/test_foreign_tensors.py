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


@pytest.mark.parametrize(
    "function",
    [fn.layer_norm, lambda x: fn.conv2d(x, x), fn.nn.LayerNorm(2), lambda x: (fn.Tensor(x) + x).numpy()],
)
def test_pytorchs_bfloat16_is_an_argument(function):
    x = np.arange(8.0).reshape(1, 2, 2, 2)
    found, expected = function(torch.tensor(x).bfloat16().mT), function(x.astype(BFLOAT16).mT)
    assert (found.dtype, found.tolist()) == (expected.dtype, expected.tolist())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pytorch_tensor_does_not_lose_its_gradient_silently(dtype):
    with pytest.raises(RuntimeError, match="requires grad"):
        fn.layer_norm(torch.ones(2, dtype=dtype, requires_grad=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_modules_pytorch_tensor_is_watched(dtype, requires_grad):
    module, traces = fn.nn.Module(), []
    module.gain = torch.ones(2, dtype=dtype, requires_grad=requires_grad)
    compiled = fn.compile(lambda x: traces.append(1) or x * module.gain.detach().float().numpy())
    for gain in (1, 1, 3, 3):
        module.gain.data.fill_(gain)
        assert compiled(np.ones(2)).tolist() == [gain, gain]
    assert len(traces) == 2
