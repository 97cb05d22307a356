"""Layers that are one matrix."""

from typing import Any

from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import flag, float_type, floats, integer
from fastnorm.nn._module import Module, for_input
from fastnorm.nn._parameters import parameter_type, uniform
from fastnorm.operand.syntax import Operand, apply
from fastnorm.operators.products import KERNEL_MATMUL


class Linear(Module):
    """``x @ weight.T + bias``, in the dtype of `x`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.in_features = integer("Linear", "in_features", in_features, 1)
        self.out_features = integer("Linear", "out_features", out_features, 1)
        dtype = parameter_type("Linear", device, dtype)
        self.weight = uniform((out_features, in_features), in_features, dtype)
        self.bias = uniform(out_features, in_features, dtype) if flag("Linear", "bias", bias) else None

    def forward(self, x: Any) -> Any:
        x = x.astype(float_type(x.dtype), copy=False) if isinstance(x, Operand) else floats("Linear", "x", x)
        weight, bias = for_input(x, self.weight, self.bias)
        if x.shape[-1:] != weight.shape[1:]:
            raise ValueError(
                f"Linear: x must have {weight.shape[1]} features in its last axis, not shape {x.shape}"
            )
        product = apply(KERNEL_MATMUL, x, weight.astype(x.dtype, copy=False).T)
        return (product if bias is None else product + bias.astype(x.dtype, copy=False)).astype(
            x.dtype, copy=False
        )
