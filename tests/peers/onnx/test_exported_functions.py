"""Functions that PyTorch exports, against ONNX Runtime."""

import pytest
import torch
from arrays import normal
from onnx_peers import checked_against_runtime, export


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def assigned(x):
    y = torch.zeros_like(x)
    y[:, 1:, ::2] = x[:, 1:, ::2].sin()
    return y + x


FUNCTIONS = {
    "assignment": assigned,
    "positions": lambda x: (x > 0).long().cumsum(1),
    "causal": lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True),
    "einsum": lambda x: torch.einsum("bhid,bhjd->bhij", x, x),
    "squeeze": lambda x: x[:, :, :1].squeeze(2).squeeze(2).relu(),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_that_pytorch_exports(tmp_path, name):
    x = normal((2, 3, 5, 4))
    path = export(Function(FUNCTIONS[name]), x, tmp_path / "m.onnx", free_axes=(0, 2, 3))
    checked_against_runtime(path, {"x": x}, {"x": normal((1, 3, 7, 6))})
