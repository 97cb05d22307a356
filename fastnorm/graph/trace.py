"""Defines stand-ins for arrays, which record in a graph what is done to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import is_real, real_array
from fastnorm.arrays.lengths import as_objects, is_free
from fastnorm.graph.ir import Graph, Value
from fastnorm.graph.weights import constants
from fastnorm.operand.dispatch import Arguments, leader
from fastnorm.operand.in_place import Normalizable
from fastnorm.operand.syntax import Axis, Operand, apply
from fastnorm.operators.base import Operator, Options, Traced, Typed, with_numpys_bits
from fastnorm.operators.elementwise import CAST, WHERE
from fastnorm.operators.options import AxisOptions, CastOptions, Key, KeyOptions, ReduceOptions
from fastnorm.operators.padding import ORDER_AS_PAD
from fastnorm.operators.reductions import CUMSUM
from fastnorm.operators.shapes import ASSIGN, BROADCAST, GATHER, SLICE
from fastnorm.tensor import callers
from fastnorm.tensor._eager import fresh, origin_of_view
from fastnorm.tensor.modes import modes
from fastnorm.tensor.tensor import Tensor

# What a method of the elements returns depends on its name.
_Method = Callable[..., Any]
Effect = tuple[Callable[..., None], list[Value]]


class ValuesNeeded(TypeError):
    """The elements of a traced value were asked for."""

    def __init__(self, use: str, value: Value) -> None:
        super().__init__(
            f"compile: {use} needs the elements of a traced {describe(value)}, which are not known yet"
        )
        self.value = value


class GradientsNeeded(BaseException):
    """Ends a trace whose call has to record gradients. The function's own handlers should not see it."""


def kind_of(value: object) -> type:
    return value._kind if isinstance(value, Tracer) else Tensor if isinstance(value, Tensor) else np.ndarray


def describe(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


@dataclass(slots=True)
class _Memory:
    """What an array would share with its views, if NumPy ran the function."""

    is_argument: bool = False
    writes: int = 0


class Trace:
    """A graph being built, and what is to be done with some of its values after each run.

    The trace of a body has a `parent`, whose values it may read. `answers` are elements that a run has given,
    in the order in which they will be asked for.
    """

    def __init__(self, graph: Graph, parent: Trace | None = None) -> None:
        self.graph, self._parent = graph, parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.effects: list[Effect] = []
        self.answers: list[np.ndarray] = []
        self.image_modes: dict[Value, str | None] = {}  # of inputs that are Pillow images
        self._captured: dict[Value, Value] = {}
        self._scalars: dict[tuple[np.dtype, bytes], Value] = {}

    def input(self, array: np.ndarray, kind: type = np.ndarray) -> Tracer:
        return Tracer(self, self.graph.input(array), _Memory(is_argument=True), kind)

    def constant(self, array: np.ndarray) -> Tracer:
        """`array` must never change."""
        return Tracer(self, self.graph.constant(array))

    def made(self, array: np.ndarray) -> Tracer:
        """Add a constant that may be new, and then counts against the budget."""
        if self.graph.budget:
            self.graph.budget.hold(array)
        return self.constant(array)

    def lengths(self, lengths: Sequence[int]) -> Tracer:
        """Return the lengths as a vector of int64."""
        return Tracer(self, self.graph.of_lengths(as_objects(lengths), np.dtype(np.int64)))

    def arange(self, count: int) -> Any:
        """Return ``np.arange(count)``, leaving a free count free."""
        if not is_free(count):
            return Tracer(self, self.graph.made(np.arange(count)))
        return (
            apply(CUMSUM, np.broadcast_to(self.lengths([1]).reshape(()), [count]), options=AxisOptions(0)) - 1
        )

    def knows(self, value: Value) -> bool:
        return value.elements is not None or bool(self.answers)

    def elements(self, value: Value, use: str) -> np.ndarray:
        """Return the elements of a value. They may be objects, each an int or a Length."""
        if value.elements is not None:
            return value.elements
        if not self.answers:
            raise ValuesNeeded(use, value)
        return self.answers.pop(0)

    def body(self, function: Callable[..., Sequence[object]], *inputs: Typed) -> tuple[Graph, list[Tracer]]:
        """Trace ``function(trace, *values like the inputs)``. Return its graph and what it captures."""
        graph = Graph(False, self.graph.widens, self.graph.scope, self.graph.budget, self.graph.shelf)
        graph.weight_copies = self.graph.weight_copies
        graph.origin, inner = self.graph.origin, Trace(graph, self)
        results = function(inner, *[Tracer(inner, graph.input(example)) for example in inputs])
        graph.finish(list(map(inner.value_of, results)))
        return graph, [
            Tracer(self, outer) for outer, captured in inner._captured.items() if captured.elements is None
        ]

    def _capture(self, declared: Value, parent: Graph) -> Value:
        outer, graph = parent.unrounded(declared), self.graph
        if outer not in self._captured:
            if outer.lengths is not None:
                self._captured[outer] = graph.of_lengths(outer.lengths, outer.dtype)
            else:
                self._captured[outer] = (
                    graph.input(outer.like) if outer.data is None else graph.constant(outer.data)
                )
        inner = self._captured[outer]
        return inner if outer is declared else graph.add(CAST, [inner], CastOptions(declared.dtype))[0]

    def value_of(self, operand: object) -> Value:
        if isinstance(operand, Tracer):
            if operand._trace is not self and self._parent:
                return self._capture(self._parent.value_of(operand), self._parent.graph)
            if operand._trace is not self:
                raise TypeError("compile: a traced value was kept from another trace")
            return operand.value
        if isinstance(operand, Tensor):
            if modes.watch is not None and modes.recording and operand.requires_grad:
                raise GradientsNeeded
            if operand._owned:
                # While the graph holds it, a write to the Tensor goes elsewhere.
                return self.graph.constant(operand._read())
            operand = operand._read()
        array = real_array("compile", "a constant", operand)
        if not array.ndim:
            if (key := (array.dtype, array.tobytes())) not in self._scalars:
                self._scalars[key] = self.graph.constant(constants.interned(array, private=False))
            return self._scalars[key]
        return self.graph.constant(
            constants.laid_out_alike(array) if self.graph.exact else constants.interned(array, private=False)
        )


def _needs_elements(method: str, use: str) -> _Method:
    def answer(self: Tracer, *arguments: object, **keywords: object) -> object:
        elements = self._trace.elements(self.value, use)
        if elements.dtype == object and method not in ("item", "tolist", "__bool__"):
            elements = elements.astype(self.dtype)
        return getattr(elements, method)(*arguments, **keywords)

    return answer


def _lacking(name: str) -> property:
    def refuse(_: Tracer) -> NoReturn:
        hint = "compile: " if hasattr(np.ndarray, name) else ""
        raise AttributeError(f"{hint}{name} is not supported on traced values")

    return property(refuse)


def _augmented(name: str) -> Callable[[Tracer, object], object]:
    """NumPy's scalars never change: Python then makes ``s = s + 1`` of ``s += 1``."""
    in_place = getattr(Operand, name)
    return lambda self, operand: NotImplemented if self._kind is np.generic else in_place(self, operand)


class Tracer(Normalizable):
    """`kind` is what it stands for: an array, a NumPy scalar or a Tensor. Only arrays have views."""

    __slots__ = (
        "__weakref__",
        "_is_in_c_order",
        "_kind",
        "_memory",
        "_origin",
        "_slice_of",
        "_trace",
        "_value",
        "_writes",
    )
    _priority = 1

    def __init__(
        self, trace: Trace, value: Value, memory: _Memory | None = None, kind: type = np.ndarray
    ) -> None:
        self._kind, self._is_in_c_order = kind, False
        self._trace, self._value, self._memory = trace, value, memory or _Memory()
        self._writes = self._memory.writes
        self._slice_of: tuple[Tracer, Key] | None = None
        self._origin: callers.Origin | None = None

    @property
    def _array(self) -> np.ndarray:  # type: ignore[override]
        return self._value.like

    @property
    def _image_mode(self) -> str | None:
        return self._trace.image_modes.get(self._value)

    # Translations ask for these all the time, and here no Python runs.
    shape = property(attrgetter("_value.shape"))
    dtype = property(attrgetter("_value.dtype"))
    ndim = property(attrgetter("_value.like.ndim"))
    size = property(attrgetter("_value.like.size"))

    @property
    def value(self) -> Value:
        if self._writes != self._memory.writes:
            # Whether a reshape saw the write depends on the memory order, but a slice always does.
            if not self._slice_of:
                raise TypeError(
                    "compile: an array was read after a write to memory that it shares; "
                    "copy one of the two first"
                )
            whole, key = self._slice_of
            self._value = self._apply(SLICE, [whole], KeyOptions(key)).value
            self._writes = self._memory.writes
        return self._value

    def _lift(self, array: np.ndarray) -> Tracer:
        return Tracer(self._trace, self._trace.value_of(array))

    def _adopt(self, array: np.ndarray) -> Tensor | np.ndarray:
        return fresh(array) if self._kind is Tensor and is_real(array.dtype) else array

    def _beside(self, tensors: Sequence[Tensor | None]) -> list[Operand | None]:
        if self._kind is Tensor:
            return list(tensors)
        return [
            None if tensor is None else Tracer(self._trace, self._trace.value_of(tensor.detach()))
            for tensor in tensors
        ]

    def _in_c_order(self) -> Tracer:
        # A plan may drop the reshapes that say so.
        result = super()._in_c_order()
        result._is_in_c_order = True
        return result

    def _as_padding_of(self, original: object) -> Tracer:
        follows_numpy = self._trace.graph.exact and self._kind is not Tensor
        return self._apply(ORDER_AS_PAD, (self, original), None) if follows_numpy else self

    def _apply(
        self,
        operator: Operator[Options],
        inputs: Sequence[object],
        options: Options,
        prepared: object = None,
        bodies: Sequence[Graph] = (),
    ) -> Any:
        trace = self._trace
        for operand in inputs:
            if type(operand) is Tracer and operand._trace.depth > trace.depth:
                trace = operand._trace
        graph = trace.graph
        if graph.finished and not graph.rewriting:
            raise TypeError("compile: a traced value was kept, and used after its function had returned")
        values: list[Value | None] = []
        kind: type = np.ndarray
        for operand in inputs:
            if type(operand) is Tracer and operand._trace is trace:
                is_tensor, value = operand._kind is Tensor, operand.value
            elif operand is None:
                is_tensor, value = False, None
            else:
                is_tensor, value = kind_of(operand) is Tensor, trace.value_of(operand)
            # An array that is indexed by a Tensor gives an array.
            if is_tensor and not (values and operator is GATHER):
                kind = Tensor
            values.append(value)
        if operator.expand and not graph.exact:
            operator.infer(options, *[value and value.like for value in values])
            return operator.expand(options, *[value and Tracer(trace, value, None, kind) for value in values])
        if graph.exact and operator.in_numpy and kind is not Tensor:
            operator = with_numpys_bits(operator)
        results = (
            graph.add_with_bodies(operator, values, options, bodies)
            if bodies
            else graph.add(operator, values, options)
        )
        if len(results) > 1 or operator.has_bodies:
            return tuple(Tracer(trace, value, None, kind) for value in results)
        if operator.is_view and self._kind is np.ndarray:
            result = Tracer(trace, results[0], self._memory)
            result._slice_of = (self, options.key) if isinstance(options, KeyOptions) else None
            return result
        result = Tracer(trace, results[0], None, kind)
        if operator.is_view and kind is Tensor:
            result._origin = origin_of_view(self, self._origin)
        if results[0].shape or operator in (WHERE, BROADCAST):
            return result
        return result if operator is CAST and self._kind is np.ndarray else result._as_scalar()

    def _as_scalar(self) -> Tracer:
        """NumPy gives most 0-d results as scalars."""
        return (
            self if self.ndim or self._kind is Tensor else Tracer(self._trace, self.value, None, np.generic)
        )

    def _reduce(
        self,
        operator: Operator[ReduceOptions],
        axis: Axis,
        dtype: DTypeLike | None,
        keepdims: bool,
        ddof: float = 0,
    ) -> Tracer:
        return super()._reduce(operator, axis, dtype, keepdims, ddof)._as_scalar()

    def _position(self, operator: Operator[AxisOptions], axis: int | None, keepdims: bool) -> Tracer:
        return super()._position(operator, axis, keepdims)._as_scalar()

    def __getitem__(self, key: object) -> Tracer:
        found = super().__getitem__(key)
        if found.shape:
            return found
        parts = key if isinstance(key, tuple) else (key,)
        if not any(part is Ellipsis for part in parts):
            return found._as_scalar()
        return found._as_array()

    def __pow__(self, exponent: object) -> Tracer:
        # Only NumPy's arrays take the shortcut that changes a bool's dtype.
        is_bool = self._kind is np.generic and self.dtype == bool
        return self._power(exponent) if is_bool else super().__pow__(exponent)

    def _as_array(self) -> Tracer:
        return Tracer(self._trace, self.value) if self._kind is np.generic else self

    def _update(
        self, operator: Operator[Options], inputs: Sequence[object], options: Options, prepared: object = None
    ) -> Tracer:
        if self._origin:
            callers.check_write(operator.name, self._origin)
        if self._memory.is_argument:
            raise TypeError(
                f"compile: {operator.name} would write into an argument; "
                "write x = x + y for x += y, or copy x first"
            )
        result = self._apply(operator, inputs, options)
        self._check_update(operator.name, result._array)
        changes = [(self, result.astype(self.dtype, copy=False))]
        while whole := changes[-1][0]._slice_of:
            changes.append((whole[0], self._apply(ASSIGN, (whole[0], changes[-1][1]), KeyOptions(whole[1]))))
        if self._trace.graph.exact:
            # A write keeps the memory order, on which later sums depend. So slices are taken anew.
            if len(changes) == 1 and operator is not ASSIGN:
                changes = [(self, self._apply(ASSIGN, changes[0], KeyOptions((...,))))]
            changes = changes[-1:]
        # Every other view of this memory is now out of date.
        self._memory.writes += 1
        for tracer, changed in changes:
            tracer._value, tracer._writes = changed.value, self._memory.writes
        return self

    def _unsupported(
        self, name: str, function: Callable[..., object], arguments: Sequence[object], keywords: Arguments
    ) -> NoReturn:
        options = f" with {', '.join(keywords)}" if keywords else ""
        raise TypeError(f"compile: {name}{options} is not supported on traced values")

    def _after_each_run(self, action: Callable[..., None], values: Sequence[object]) -> None:
        self._trace.effects.append((action, [self._trace.value_of(operand) for operand in values]))

    def detach(self) -> Tracer:
        if self._kind is Tensor:
            return Tracer(self._trace, self.value, None, Tensor)
        return self.astype(self.dtype)

    clone = __copy__ = detach

    def copy(self) -> Tracer:
        return self.detach() if self._kind is Tensor else super().copy()

    def numpy(self) -> Tracer:
        return Tracer(self._trace, self.value, _Memory(is_argument=True))

    def __deepcopy__(self, _: object) -> Tracer:
        return self.detach()

    def __format__(self, spec: str) -> str:
        if spec and self.value.data is None:
            raise ValuesNeeded("formatting", self.value)
        return format(self.value.data, spec) if spec else repr(self)

    def __round__(self, digits: int | None = None) -> NoReturn:
        self._unsupported("round()", round, (), {})

    __bool__ = _needs_elements("__bool__", "branching (if, while, and, or; np.where can be traced)")
    __float__ = _needs_elements("__float__", "float()")
    __int__ = _needs_elements("__int__", "int()")
    __index__ = _needs_elements("__index__", "use as an integer")
    __array__ = _needs_elements(
        "__array__",
        "np.asarray (write np.asarray(x, like=x)), "
        "indexing a plain array (write np.asarray(table, like=ids)[ids]), "
        "use as a mask (write np.where), or a write into a plain array",
    )
    item = _needs_elements("item", "item()")
    tolist = _needs_elements("tolist", "tolist()")

    def __repr__(self) -> str:
        return f"traced {describe(self._value)}"


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Tracer, f"__i{_name}__", _augmented(f"__i{_name}__"))
# A __getattr__ would slow down every other attribute.
for _name in {*dir(np.ndarray), *dir(Tensor)} - {*dir(Tracer)}:
    if not _name.startswith("_"):
        setattr(Tracer, _name, _lacking(_name))


def value_of(traced: Traced) -> Value:
    """Return the graph's value behind what code in NumPy's syntax takes for an array."""
    tracer: object = traced
    assert isinstance(tracer, Tracer)
    return tracer.value


def apply_with_bodies(
    operator: Operator[Options], inputs: Sequence[object], options: Options, bodies: Sequence[Graph]
) -> tuple[Tracer, ...]:
    """Apply an operator that runs other graphs. At least one of the inputs is traced."""
    return leader(inputs)._apply(operator, inputs, options, bodies=bodies)
