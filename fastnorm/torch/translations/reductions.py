"""Sums, extremes and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import torch

from fastnorm import functional
from fastnorm.arrays.arguments import FLOAT64, is_float
from fastnorm.graph.translating import require, softmax
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import AxisOptions
from fastnorm.operators.ranking import top_k
from fastnorm.operators.reductions import CUMSUM
from fastnorm.torch.translations.table import AtenCall, Translation, translates

_Dims: TypeAlias = int | list[int] | None


def _axes(x: Traced, dim: _Dims) -> tuple[int, ...] | None:
    """To PyTorch, an empty list means all."""
    require(x.size != 0, "the tensor is empty")
    return None if dim is None or dim == [] or not x.ndim else tuple(np.atleast_1d(dim).tolist())


def _reduction(name: str) -> Callable[..., Traced]:
    def translate(call: AtenCall, x: Traced, dim: _Dims = None, keepdim: bool = False) -> Traced:
        require(dim != [] or name not in ("any", "all"), "it has no axes")
        return getattr(call.operand(x), name)(_axes(x, dim), keepdims=keepdim)

    return translate


for _name, _operators in {
    "sum": "sum sum.dim_IntList",
    "mean": "mean mean.dim",
    "prod": "prod prod.dim_int",
    "max": "max amax",
    "min": "min amin",
    "any": "any any.dim any.dims",
    "all": "all all.dim all.dims",
}.items():
    translates(_operators)(_reduction(_name))


def _position(name: str) -> Callable[..., Traced]:
    return lambda _, x, dim, keepdim: getattr(x, name)(dim, keepdims=keepdim)


def _extreme(name: str) -> Translation:
    return lambda call, *arguments: [
        _reduction(name)(call, *arguments),
        _position(f"arg{name}")(call, *arguments),
    ]


for _name in ("max", "min"):
    translates(f"arg{_name}")(_position(f"arg{_name}"))
    translates(f"{_name}.dim")(_extreme(_name))


@translates("topk")
def _top(call: AtenCall, x: Traced, count: int, dim: int, largest: bool, _: bool) -> Sequence[Traced]:
    require(x.ndim and x.size != 0 and count != 0, "it ranks nothing")
    require((x := call.operand(x)).dtype == np.float32, f"it ranks {x.dtype}")
    return top_k(x, count, dim, largest)


@translates("var.correction")
def _variance(call: AtenCall, x: Traced, dim: _Dims, *, correction: float | None, keepdim: bool) -> Traced:
    """PyTorch sums moments in float64, where no float32 overflows or vanishes."""
    axes, correction = _axes(x, dim), 1 if correction is None else correction
    count = x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    require(count > math.floor(correction), "it has no degrees of freedom")
    return call.operand(x, FLOAT64).var(axes, ddof=correction, keepdims=keepdim)


@translates("std.correction")
def _deviation(call: AtenCall, x: Traced, dim: _Dims, *, correction: float | None, keepdim: bool) -> Traced:
    return np.sqrt(_variance(call, x, dim, correction=correction, keepdim=keepdim))


@translates("var_mean.correction")
def _moments(
    call: AtenCall, x: Traced, dim: _Dims, *, correction: float | None, keepdim: bool
) -> list[Traced]:
    x = call.operand(x, FLOAT64)
    variance = _variance(call, x, dim, correction=correction, keepdim=keepdim)
    return [variance, x.mean(_axes(x, dim), keepdims=keepdim)]


@translates("linalg_vector_norm")
def _norm(call: AtenCall, x: Traced, order: float, dim: _Dims, keepdim: bool) -> Traced:
    require(order in (1, 2, math.inf), f"its order is {order}")
    x, axes = call.operand(x), _axes(x, dim)
    if order == 2:
        return np.sqrt((x * x).sum(axes, keepdims=keepdim))
    return abs(x).sum(axes, keepdims=keepdim) if order == 1 else abs(x).max(axes, keepdims=keepdim)


@translates("cumsum")
def _cumsum(call: AtenCall, x: Traced, dim: int) -> Traced:
    # PyTorch keeps the running sum of floats in float64.
    wide = np.dtype(float) if is_float(call.dtype) else call.dtype
    return apply(CUMSUM, call.operand(call.operand(x), wide), options=AxisOptions(dim % x.ndim))


translates("_softmax")(lambda call, x, dim, _: softmax(call.operand(x), dim))
translates("_log_softmax")(lambda call, x, dim, _: functional.log_softmax(call.operand(x), dim))


@translates("_safe_softmax")
def _safe_softmax(call: AtenCall, x: Traced, dim: int, _: torch.dtype | None) -> Traced:
    x = call.operand(x)
    return np.where(x.max(dim, keepdims=True) == -np.inf, 0, softmax(x, dim))
