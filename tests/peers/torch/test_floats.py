"""Python's floats, which Dynamo passes as tensors if it is told that all is dynamic."""

import torch
from torch_backend import needs_new_dynamo

import fastnorm.torch


class Norm(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.eps, self.shift = 1e-3, 0.5

    def forward(self, x):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps) + self.shift


@needs_new_dynamo
def test_a_float_is_a_constant_until_it_changes():
    norm, x = Norm(), torch.randn(3, 8)
    compiled = torch.compile(norm, backend="fastnorm", dynamic=True)
    for eps, shift, is_fused in (1e-3, 0.5, True), (1e-3, 0.25, True), (0.7, 0.75, False), (0.2, 0.5, False):
        norm.eps, norm.shift = eps, shift
        torch.testing.assert_close(compiled(x), norm(x))
        assert ("rms_norm" in fastnorm.torch.explain(compiled, x)) == is_fused
