"""The table of translations. Each takes a Call, and then the operator's arguments with all defaults."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from torch import fx

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.arrays.lengths import LONGEST, is_free
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.operand.syntax import apply
from fastnorm.operators.elementwise import ROUNDING_CAST
from fastnorm.operators.options import CastOptions
from fastnorm.operators.shapes import RESHAPE

Function = Callable[..., Any]
TRANSLATIONS: dict[str, Function] = {}


class Call(NamedTuple):
    trace: Trace
    node: fx.Node
    dtype: np.dtype  # of the first result, to which it is cast afterwards

    def operand(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """A tensor or a number in `dtype`, or the result's. Half types are computed in float32."""
        dtype = dtype or self.dtype
        if not isinstance(value, Tracer):
            require(_holds(dtype, value), f"a number is out of the range of {dtype}")
        dtype = COMPUTE_TYPES.get(dtype, dtype)
        if is_free(value):
            value = self.trace.lengths([value]).reshape(())
        if isinstance(value, Tracer):
            return value.astype(dtype, copy=False)
        return Tracer(self.trace, self.trace.graph.made(np.array(value).astype(dtype)))

    def promoted(self, value: Any, dtype: np.dtype | None = None) -> Any:
        """As `operand`, but rounded to a half type first, as PyTorch does with most operands."""
        dtype = dtype or self.dtype
        if isinstance(value, Tracer) and value.dtype == dtype:
            return self.operand(value, dtype)
        return self.operand(rounded(self.operand(value, dtype), dtype), dtype)

    def filler(self, value: Any) -> Any:
        """PyTorch checks a value to fill with against the dtype's range, even if it comes as a tensor."""
        is_safe = not isinstance(value, Tracer) or np.can_cast(value.dtype, self.dtype)
        require(is_safe, "it fills with a tensor of a wider type")
        return self.operand(value)

    def full(self, shape: Sequence[Any], value: Any) -> Any:
        return np.broadcast_to(rounded(self.filler(value), self.dtype), shape)


def _holds(dtype: np.dtype, number: Any) -> bool:
    """Past a dtype's range, PyTorch's operators variously wrap, saturate or raise, so they are left to it."""
    if dtype.kind == "b" or (is_free(number) and dtype.itemsize >= 4):
        return True
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        if is_free(number):
            return largest > LONGEST or -int(largest) <= number <= int(largest)
        return not math.isfinite(number) or abs(number) <= largest
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def rounded(x: Any, dtype: np.dtype) -> Any:
    """A graph passes the half types on in float32 unless it is told to round, and PyTorch always rounds."""
    is_exact = x.dtype == dtype and x._trace.graph.unrounded(x.value) is x.value
    return x if is_exact else apply(ROUNDING_CAST, x, options=CastOptions(dtype))


def translates(names: str) -> Callable[[Function], Function]:
    """Register a function for these operators of ATen. A name without an overload is the default one."""

    def register(function: Function) -> Function:
        for name in names.split():
            TRANSLATIONS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise ValueError(reason)


def before_reshape(x: Any) -> Any:
    """What `x` is a reshape of, or itself."""
    node = x.value.made_by(RESHAPE)
    return Tracer(x._trace, node.source) if node else x


def along(x: Any, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), index, ...)]
