"""The table of translations. Each takes an AtenCall, then the operator's arguments with all defaults."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import ml_dtypes
import numpy as np
from torch import fx

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.arrays.lengths import LONGEST, Length, is_free
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.elementwise import ROUNDING_CAST
from fastnorm.operators.options import CastOptions
from fastnorm.operators.shapes import RESHAPE

# A number may be a free length.
TensorOrNumber: TypeAlias = Traced | float
# An operator with several results gives a sequence, which may stop short of those that no one reads.
Translation: TypeAlias = Callable[..., Traced | Sequence[Traced]]
_Registered = TypeVar("_Registered", bound=Translation)
TRANSLATIONS: dict[str, Translation] = {}


class AtenCall(NamedTuple):
    """The node that is being translated, with PyTorch's rules for its operands."""

    trace: Trace
    node: fx.Node
    dtype: np.dtype  # of the first result, to which it is cast afterwards

    def operand(self, value: TensorOrNumber, dtype: np.dtype | None = None) -> Traced:
        """Cast to `dtype`, or else to the result's. Half types are computed in float32."""
        dtype = dtype or self.dtype
        if isinstance(value, Tracer):
            return as_traced(value.astype(COMPUTE_TYPES.get(dtype, dtype), copy=False))
        require(_holds(dtype, number := cast(float, value)), f"a number is out of the range of {dtype}")
        compute = COMPUTE_TYPES.get(dtype, dtype)
        if isinstance(number, Length):
            return as_traced(self.trace.lengths([number]).reshape(()).astype(compute, copy=False))
        return as_traced(Tracer(self.trace, self.trace.graph.made(np.array(number).astype(compute))))

    def promoted(self, value: TensorOrNumber, dtype: np.dtype | None = None) -> Traced:
        """Do as `operand`, but round to a half type first, as PyTorch does with most operands."""
        dtype = dtype or self.dtype
        if isinstance(value, Tracer) and value.dtype == dtype:
            return self.operand(value, dtype)
        return self.operand(rounded(self.operand(value, dtype), dtype), dtype)

    def filler(self, value: TensorOrNumber) -> Traced:
        """PyTorch checks a value to fill with against the dtype's range, even if it comes as a tensor."""
        is_safe = not isinstance(value, Tracer) or np.can_cast(value.dtype, self.dtype)
        require(is_safe, "it fills with a tensor of a wider type")
        return self.operand(value)

    def full(self, shape: Sequence[int], value: TensorOrNumber) -> Traced:
        return np.broadcast_to(rounded(self.filler(value), self.dtype), shape)


def _holds(dtype: np.dtype, number: float) -> bool:
    """Past a dtype's range, PyTorch's operators variously wrap, saturate or raise, so they are left to it."""
    if dtype.kind == "b" or (is_free(number) and dtype.itemsize >= 4):
        return True
    if is_float(dtype):
        largest = float(ml_dtypes.finfo(dtype).max)
        if is_free(number):
            return largest > LONGEST or -int(largest) <= number <= int(largest)
        return not math.isfinite(number) or abs(number) <= largest
    return bool(np.iinfo(dtype).min <= number <= np.iinfo(dtype).max)


def rounded(x: Traced, dtype: np.dtype) -> Traced:
    """A graph passes the half types on in float32 unless it is told to round, and PyTorch always rounds."""
    tracer = as_tracer(x)
    is_exact = x.dtype == dtype and tracer._trace.graph.unrounded(tracer.value) is tracer.value
    return x if is_exact else apply(ROUNDING_CAST, x, options=CastOptions(dtype))


def translates(names: str) -> Callable[[_Registered], _Registered]:
    """Register a function for these operators of ATen. A name without an overload is the default one."""

    def register(function: _Registered) -> _Registered:
        for name in names.split():
            TRANSLATIONS[f"aten.{name}" if "." in name else f"aten.{name}.default"] = function
        return function

    return register


def source_of(x: Traced, operator: Operator) -> Traced | None:
    """Return the first input of the node that made `x`, if that node applies `operator`."""
    tracer = as_tracer(x)
    node = tracer.value.made_by(operator)
    return as_traced(Tracer(tracer._trace, node.source)) if node else None


def before_reshape(x: Traced) -> Traced:
    """Return what `x` is a reshape of, or else `x`."""
    source = source_of(x, RESHAPE)
    return x if source is None else source


def indexed(x: Traced, axis: int, index: int | slice | Traced) -> Traced:
    return x[(*[slice(None)] * (axis % x.ndim), index, ...)]
