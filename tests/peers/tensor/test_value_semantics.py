"""Tensors keep their values when they share memory with PyTorch."""

import torch

import fastnorm as fn


def test_dlpack_to_and_from_pytorch():
    theirs = torch.arange(6.0).reshape(2, 3)
    t = fn.Tensor(theirs)
    assert t.data_ptr() == theirs.data_ptr()
    t += 1
    exported = torch.from_dlpack(t)
    clone = t.clone()
    torch.from_dlpack(t).zero_()
    assert clone[0, 0].item() == 1
    t += 1
    assert (theirs[0, 0], exported[0, 0], t[0, 0].item()) == (0, 1, 2)
    assert torch.from_dlpack(t[::-1]).tolist() == t.tolist()[::-1]
