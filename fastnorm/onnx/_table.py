"""The table of supported operators. Each is a function from traced inputs and attributes to its outputs."""

import inspect
from collections.abc import Callable, Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float

Function = Callable[..., Any]


class Context(NamedTuple):
    """What an operator's function may need to know besides its inputs and attributes."""

    opset: int
    outputs: int
    constant: Callable[[np.ndarray], Any]
    reserve: Callable[[int], None]  # refuses a number of bytes over the memory limit
    branch: Callable[[Any], tuple[Any, ...]]  # gives the outputs of a graph in an attribute


class Translation(NamedTuple):
    function: Function
    # For each attribute that is supported only in part: its values, or a test of them.
    limits: dict[str, Container[Any] | Callable[[Any], bool]]
    outputs: int | None
    keeps_type: bool  # the first output has the dtype of the first input

    def unsupported(self, attributes: dict[str, Any], outputs: int) -> Iterator[str]:
        known = inspect.getfullargspec(self.function).kwonlyargs
        for name, value in attributes.items():
            limit = self.limits.get(name, lambda _: True)
            if name not in known:
                yield f"attribute {name}"
            elif not (limit(value) if callable(limit) else value in limit):
                yield f"attribute {name}={value!r}"
        if self.outputs and outputs > self.outputs:
            yield f"with {outputs} outputs"


TRANSLATIONS: dict[str, Translation] = {}


def translates(
    name: str, outputs: int | None = None, keeps_type: bool = True, **limits: Any
) -> Callable[[Function], Function]:
    """Register a function. Its keyword-only parameters are the attributes that it understands."""

    def register(function: Function) -> Function:
        TRANSLATIONS[name] = Translation(function, limits, outputs, keeps_type)
        return function

    return register


def listed(value: Any) -> list[Any]:
    """An attribute or an input as Python's numbers; the plan is made for these very values."""
    return [] if value is None else value if isinstance(value, list) else value.ravel().tolist()


def widened(x: Any) -> Any:
    """In 16 bits, sums stall and overflow on the way to a result that would fit."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize == 2 else x


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
