"""The table of translations. Each takes a Call, and then the operator's arguments with all defaults."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import fx

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.lengths import is_free
from fastnorm.graph.trace import Trace, Tracer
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
        dtype = COMPUTE_TYPES.get(dtype, dtype)
        if is_free(value):
            value = self.trace.lengths([value]).reshape(())
        if isinstance(value, Tracer):
            return value.astype(dtype, copy=False)
        return Tracer(self.trace, self.trace.graph.made(np.array(value).astype(dtype)))

    def full(self, shape: Sequence[Any], value: Any) -> Any:
        return np.broadcast_to(self.operand(value).astype(self.dtype, copy=False), shape)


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
    return Tracer(x._trace, node.inputs[0]) if node else x


def along(x: Any, axis: int, index: Any) -> Any:
    return x[(*[slice(None)] * (axis % x.ndim), index, ...)]
