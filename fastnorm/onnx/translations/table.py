"""The table of supported operators. Each is a function from traced inputs and attributes to its outputs."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.trace import Trace, Tracer

Function = Callable[..., Any]
_LONGEST_LIST = 1 << 16


class Context(NamedTuple):
    """What an operator's function may need besides its inputs and attributes."""

    opset: int
    outputs: int
    trace: Trace
    translate: Callable[..., list[Any]]  # from a branch, a body's trace and its parameters to its outputs

    def reserve(self, size: int) -> None:
        """Refuse a number of bytes over the memory limit."""
        graph = self.trace.graph
        if graph.budget:
            graph.budget.check(graph.scope.value(size))

    def full(self, shape: Sequence[int], value: np.ndarray) -> Any:
        """It takes no memory."""
        return np.broadcast_to(self.trace.constant(np.asarray(value).reshape(())), shape)

    def number(self, length: int) -> Any:
        """A scalar of int64, which leaves a free length free."""
        return self.trace.lengths([length]).reshape(())

    def arange(self, count: int) -> Any:
        self.reserve(8 * count)
        return self.trace.arange(count)


class Inline(NamedTuple):
    """In place of outputs: the steps of this graph take the node's place."""

    graph: Any


class Then(NamedTuple):
    """In place of outputs: ``function(context, *values)`` makes them, as a step of its own.

    If that asks for elements, the next stage does not compute the values again.
    """

    function: Function
    values: Sequence[Any]


class Deferred(NamedTuple):
    """In place of outputs: a stage ends here, and ``run(turn, *inputs)`` makes them from arrays.

    ``turn(parameters, held)`` runs the body, while so many bytes are held.
    """

    body: Any
    inputs: list[Any]
    run: Function


def _is_within(value: Any, limit: Container[Any] | Callable[[Any], bool]) -> bool:
    """The attribute may be of any type."""
    try:
        if isinstance(limit, range):  # it would compare anything else with each of its numbers
            return isinstance(value, int) and value in limit
        return limit(value) if callable(limit) else value in limit
    except (TypeError, ValueError, AttributeError):
        return False


class Translation(NamedTuple):
    function: Function
    attributes: list[str]
    # For each attribute that is supported only in part: its values, or a test of them.
    limits: dict[str, Container[Any] | Callable[[Any], bool]]
    # How many are supported, if the operator may have more.
    inputs: int | None
    outputs: int | None
    keeps_type: bool  # the first output has the dtype of the first input

    def unsupported(self, attributes: dict[str, Any], inputs: Sequence[str], outputs: int) -> Iterator[str]:
        for name, value in attributes.items():
            if name not in self.attributes:
                yield f"attribute {name}"
            elif name in self.limits and not _is_within(value, self.limits[name]):
                yield f"attribute {name}={value!r}"
        if self.inputs and any(inputs[self.inputs :]):
            yield f"with more than {self.inputs} inputs"
        if self.outputs and outputs > self.outputs:
            yield f"with {outputs} outputs"


TRANSLATIONS: dict[str, Translation] = {}
# For the operators that had another form: the opset that ended it, and its translation.
_EARLY: dict[str, tuple[int, Translation]] = {}


def translation_at(operator: str, opset: int) -> Translation:
    end, early = _EARLY.get(operator, (0, TRANSLATIONS[operator]))
    return early if opset < end else TRANSLATIONS[operator]


def translates(
    name: str,
    outputs: int | None = None,
    keeps_type: bool = True,
    attributes: Sequence[str] = (),
    before: int = 0,
    inputs: int | None = None,
    **limits: Any,
) -> Callable[[Function], Function]:
    """Register a function. Its keyword-only parameters and `attributes` are those that it understands.

    With `before`, it is for the form that the operator had before that opset.
    """

    def register(function: Function) -> Function:
        known = [*inspect.getfullargspec(function).kwonlyargs, *attributes]
        translation = Translation(function, known, limits, inputs, outputs, keeps_type)
        if before:
            _EARLY[name] = before, translation
        else:
            TRANSLATIONS[name] = translation
        return function

    return register


def standard(name: str, context: Context, /, *inputs: Any, **attributes: Any) -> Any:
    """For an operator that is made of others."""
    return TRANSLATIONS[name].function(context, *inputs, **attributes)


def listed(value: Any) -> list[Any]:
    """An attribute or an input as Python's numbers and Lengths."""
    if value is None or isinstance(value, list):
        return value or []
    require(value.size <= _LONGEST_LIST, f"a list of {value.size} lengths or axes is not supported")
    return value.value.data.ravel().tolist() if value.value.data is not None else value.ravel().tolist()


def widened(x: Any) -> Any:
    """In 16 bits, sums stall and overflow on the way to a result that would fit."""
    return x.astype(np.float32) if is_float(x.dtype) and x.dtype.itemsize == 2 else x


def where(condition: Tracer, chosen: Tracer | ArrayLike, other: Tracer | ArrayLike) -> Tracer:
    """``np.where``, whose annotations do not know that it gives a Tracer for one."""
    return cast(Tracer, np.where(condition, chosen, other))


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
