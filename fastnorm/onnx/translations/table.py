"""The table maps each supported operator to a function from traced inputs and attributes to its outputs."""

import inspect
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fastnorm.arrays.arguments import is_half
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.onnx.ir import Attribute, OnnxGraph
from fastnorm.operators.base import Traced

Function = Callable[..., Any]
# A Limit holds the supported values of an attribute, or tests for them.
Limit: TypeAlias = Container[object] | Callable[[Any], bool]
_Value = TypeVar("_Value")
_LONGEST_LIST = 1 << 16


def known_array(x: Traced) -> np.ndarray | None:
    """Return the elements of a constant, or None if only a run can give them."""
    return as_tracer(x).value.data


def constant_beside(x: Traced, array: np.ndarray) -> Traced:
    """Return `array` as a constant of the trace that `x` belongs to."""
    return as_traced(as_tracer(x)._lift(array))


class Context(NamedTuple):
    """A translation gets this besides its inputs and attributes."""

    opset: int
    outputs: int
    trace: Trace
    # ``translate(subgraph, trace, *parameters)`` returns the outputs of a branch or a loop's body.
    translate: Callable[..., list[Tracer]]

    def reserve(self, size: int) -> None:
        """Refuse a number of bytes over the memory limit."""
        graph = self.trace.graph
        if graph.budget:
            graph.budget.check(graph.scope.value(size))

    def constant(self, array: np.ndarray) -> Traced:
        return as_traced(self.trace.constant(array))

    def full(self, shape: Sequence[int], value: np.ndarray) -> Traced:
        """Return a constant filled with `value`. It is broadcast, so it takes no memory."""
        return np.broadcast_to(self.constant(np.asarray(value).reshape(())), shape)

    def zeros(self, shape: Sequence[int], dtype: DTypeLike | None) -> Traced:
        return self.full(shape, np.zeros((), dtype))

    def number(self, length: int) -> Traced:
        """Return a length as an int64 scalar. A free length stays free."""
        return as_traced(self.trace.lengths([length])).reshape(())

    def arange(self, count: int) -> Traced:
        self.reserve(8 * count)
        return self.trace.arange(count)


class Inline(NamedTuple):
    """A translation returns this to have the nodes of a graph take its node's place."""

    graph: OnnxGraph


class Then(NamedTuple):
    """A translation returns this to have ``function(context, *values)`` make its outputs in a second step.

    If that function asks for elements, the next stage does not compute the values again.
    """

    function: Function
    values: Sequence[Tracer]


class Deferred(NamedTuple):
    """A translation returns this to end a stage. ``run(run_body, *inputs)`` makes its outputs from arrays.

    ``run_body(parameters, held)`` runs one iteration of the body, while `held` bytes are in use.
    """

    body: OnnxGraph
    inputs: list[Tracer]
    run: Function


def _is_within(value: Attribute, limit: Limit) -> bool:
    """A damaged file may give the attribute any type."""
    try:
        if isinstance(limit, range):  # it would compare anything else with each of its numbers
            return isinstance(value, int) and value in limit
        return limit(value) if callable(limit) else value in limit
    except (TypeError, ValueError, AttributeError):
        return False


class Translation(NamedTuple):
    function: Function
    attributes: list[str]
    # These attributes are supported only in part.
    limits: dict[str, Limit]
    # At most this many inputs and outputs are supported. None stands for all that the operator may have.
    inputs: int | None
    outputs: int | None
    keeps_type: bool  # the first output has the dtype of the first input

    def unsupported(
        self, attributes: dict[str, Attribute], inputs: Sequence[str], outputs: int
    ) -> Iterator[str]:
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
# An operator that once had another form maps to the opset that ended that form, and its translation.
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
    **limits: Limit,
) -> Callable[[Function], Function]:
    """Register a function. Its keyword-only parameters and `attributes` are those that it understands.

    With `before`, the function translates the form that the operator had before that opset.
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


def standard(name: str, context: Context, /, *inputs: object, **attributes: object) -> Any:
    """Translate another operator, as a part of the one at hand."""
    return TRANSLATIONS[name].function(context, *inputs, **attributes)


def listed(value: Traced | list[int] | list[float] | None) -> list[Any]:
    """Return an attribute or an input as a list of Python numbers and Lengths."""
    if value is None or isinstance(value, list):
        return value or []
    require(value.size <= _LONGEST_LIST, f"a list of {value.size} lengths or axes is not supported")
    return (value if (array := known_array(value)) is None else array).ravel().tolist()


def widened(x: Traced) -> Traced:
    """Cast half floats to float32. In 16 bits, sums stall and overflow on the way to a result that fits."""
    return x.astype(np.float32) if is_half(x.dtype) else x


def along(x: Traced, axis: int, rank: int) -> Traced:
    """Append axes of length 1, so that the last axis of x broadcasts along `axis` of `rank` axes."""
    return x.reshape(*x.shape, *[1] * (rank - 1 - axis))


def where(condition: Tracer, chosen: Tracer | ArrayLike, otherwise: Tracer | ArrayLike) -> Tracer:
    """This is ``np.where`` for code that is annotated with Tracers."""
    return cast(Tracer, np.where(condition, chosen, otherwise))


def required(value: _Value | None, problem: str) -> _Value:
    """Return an optional input that the node cannot do without."""
    if value is None:
        raise ValueError(problem)
    return value
