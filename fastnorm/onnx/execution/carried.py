"""The values that one stage leaves to later ones: their types while preparing, and their arrays in a run.

Each stage has a Scope of its own, with only the lengths that it reads. A carried type labels its free
lengths, so that a later stage knows which are equal.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.lengths import as_objects, is_free, key_of, nominal, same
from fastnorm.arrays.memory import Order, dense_strides, order_of
from fastnorm.arrays.region import Region
from fastnorm.graph.ir import MOST_LENGTHS, Value
from fastnorm.graph.trace import Trace, Tracer
from fastnorm.onnx.execution.translator import OnnxValue
from fastnorm.onnx.ir import UNNAMED, DeclaredShape

# What free lengths are taken to be, where a choice must be the same for all of them.
_NOMINAL_BATCH, _NOMINAL_LENGTH = 2, 256


class LengthLabel(NamedTuple):
    """Within a run, lengths of one label are equal."""

    stage: Hashable
    number: int
    nominal: int


@dataclass(frozen=True, slots=True)
class CarriedConstant:
    data: np.ndarray = field(compare=False)
    identity: Hashable
    declared: np.dtype  # a half type, where the data is float32 in its place


class CarriedArray(NamedTuple):
    declared: np.dtype  # likewise
    shape: tuple[int | LengthLabel, ...]
    order: Order | None
    elements: tuple[int | LengthLabel, ...] | None  # if they are lengths, as a Shape's are


class CarriedType(NamedTuple):
    """A stage that was prepared for one type takes any value of an equal type."""

    sequence: type[list[Tracer]] | None  # None for a single tensor
    # None stands for a deferred loop's result, which may have any dtype and shape.
    tensors: tuple[CarriedConstant | CarriedArray | None, ...]


ANY_TENSOR = CarriedType(None, (None,))


class CarriedValue(NamedTuple):
    name: str
    type: CarriedType
    places: Sequence[int]  # of its arrays, among the stage's inputs, its outputs and its loop's results


def gives_lengths(answer: np.ndarray) -> bool:
    """Other elements are constants of the next stage, which is prepared for each of their values."""
    return answer.dtype.kind == "i" and answer.size <= MOST_LENGTHS


class LiveValues:
    """The carried values of one run.

    `nbytes` counts their arrays, apart from the feed's. Up to `slack` bytes it includes dead ones, since an
    exact count at each stage would double the time of small stages.
    """

    __slots__ = ("_slack", "answers", "arrays", "feed", "nbytes", "types")

    def __init__(self, feed: Sequence[np.ndarray], slack: int = 0) -> None:
        self.types: dict[str, CarriedType] = {}
        self.arrays: dict[str, list[np.ndarray]] = {}
        self.answers: list[np.ndarray] = []  # the elements that the next node has asked for
        self.feed, self._slack, self.nbytes = feed, slack, 0

    def update(
        self,
        inputs: list[np.ndarray],
        results: list[np.ndarray],
        new: Iterable[CarriedValue],
        dead: Iterable[str],
        answers: Iterable[int],
    ) -> None:
        """Take over from a stage."""
        given, arrays, types = inputs + results, self.arrays, self.types
        self.answers = [given[place] for place in answers]
        for name in dead:
            del arrays[name], types[name]
        for name, carried_type, places in new:
            types[name] = carried_type
            arrays[name] = [given[places[0]]] if len(places) == 1 else [given[place] for place in places]
        for result in results:
            self.nbytes += result.nbytes
        if self.nbytes > self._slack:
            sizes = {id(array): array.nbytes for array in chain(self.answers, *arrays.values())}
            sizes |= dict.fromkeys(map(id, self.feed), 0)
            self.nbytes = sum(sizes.values())

    def finished_among(self, names: Iterable[str]) -> set[str]:
        """Return the values that could be outputs as they stand: arrays in C order that nothing shares."""
        is_shared: dict[int, bool] = {}
        for arrays in (self.feed, *self.arrays.values()):
            for array in arrays:
                is_shared[id(array)] = id(array) in is_shared
        finished = set()
        for name in names:
            if self.arrays.get(name) and not self.types[name].sequence:
                (tensor,), (array,) = self.types[name].tensors, self.arrays[name]
                has_its_dtype = tensor is None or tensor.declared == array.dtype
                if has_its_dtype and not is_shared[id(array)] and array.flags.c_contiguous:
                    finished.add(name)
        return finished


class StageInputs:
    """Adds the inputs of a stage's graph, each when it is first read."""

    def __init__(self, trace: Trace, live: LiveValues) -> None:
        self._trace, self._graph, self._live = trace, trace.graph, live
        self.names: list[str] = []
        self.strides: list[tuple[int, ...]] = []
        self.orders: dict[Value, Order | None] = {}
        self.types: dict[str, CarriedType] = {}  # of the carried values that were read
        self.first_typed: dict[str, OnnxValue] = {}  # those of them that were ANY_TENSOR
        self.labelled: dict[LengthLabel, int] = {}
        self._named: dict[tuple[str, bool], int] = {}

    def _add(self, name: str, array: np.ndarray, shape: Sequence[int], order: Order | None) -> Value:
        with self._graph.scope.cautious():
            strides = dense_strides(tuple(shape), array.itemsize, order)
        value = self._graph.input(Region(tuple(shape), array.dtype, strides))
        self.names.append(name)
        self.strides.append(strides)
        self.orders[value] = order
        return value

    def _symbol(
        self, kind: str, place: int, actual: int, nominal_length: int, may_be_empty: bool = False
    ) -> int:
        """Return an axis or an element of the input that is added next, as a free length."""
        return self._graph.scope.symbol(kind, (len(self.names), place), actual, nominal_length, may_be_empty)

    def declared(
        self, name: str, array: np.ndarray, declared: DeclaredShape | None, is_past: bool = False
    ) -> Tracer:
        """Free lengths of one name are one length, for as long as they are equal."""
        shape = list(array.shape)
        # A scalar may come with axes of length 1, which then stay fixed.
        for axis, label in enumerate([UNNAMED] * array.ndim if declared is None else declared):
            may_be_empty = is_past and (axis, array.ndim) == (2, 4)
            if isinstance(label, str) and (shape[axis] or may_be_empty):
                nominal_length = _NOMINAL_LENGTH if axis else _NOMINAL_BATCH
                length = self._symbol("axis", axis, shape[axis], nominal_length, may_be_empty)
                # No other value may come by a length that can be 0.
                key = label, may_be_empty
                is_known = label != UNNAMED and same(length, self._named.setdefault(key, length))
                shape[axis] = self._named[key] if is_known else length
        order = None if array.flags.c_contiguous else order_of(array)
        return Tracer(self._trace, self._add(name, array, shape, order))

    def elements(self, name: str, array: np.ndarray) -> np.ndarray:
        """Add an input of a fixed shape, and return its elements: as free lengths, if they can be."""
        elements = array.copy()
        if gives_lengths(array):
            actual = enumerate(array.ravel().tolist())
            lengths = [self._symbol("element", place, length, _NOMINAL_LENGTH) for place, length in actual]
            elements = as_objects(lengths).reshape(array.shape)
        self.declared(name, array, array.shape)
        return elements

    def resume(self, name: str) -> OnnxValue | None:
        """Return the value of that name that an earlier stage has left, if there is one."""
        if (carried_type := self._live.types.get(name)) is None:
            return None
        self.types[name], arrays, tensors = carried_type, iter(self._live.arrays[name]), []
        for tensor in carried_type.tensors:
            if tensor is None:
                self.first_typed[name] = result = self.declared(name, next(arrays), None)
                return result
            if isinstance(tensor, CarriedConstant):
                value = self._graph.constant(tensor.data)
            else:
                value = self._resumed_array(name, tensor, next(arrays))
            tensors.append(Tracer(self._trace, value).astype(tensor.declared, copy=False))
        return carried_type.sequence(tensors) if carried_type.sequence else tensors[0]

    def _resumed_array(self, name: str, tensor: CarriedArray, array: np.ndarray) -> Value:
        if tensor.elements is None:
            return self._add(name, array, self._lengths("axis", tensor.shape, array.shape), tensor.order)
        lengths = self._lengths("element", tensor.elements, array.ravel().tolist())
        self._add(name, array, array.shape, None)
        return self._graph.of_lengths(as_objects(lengths).reshape(array.shape), array.dtype)

    def _lengths(self, kind: str, labels: Sequence[int | LengthLabel], actual: Sequence[int]) -> list[int]:
        for place, label in enumerate(labels):
            if isinstance(label, LengthLabel) and label not in self.labelled:
                self.labelled[label] = self._symbol(kind, place, actual[place], label.nominal)
        return [self.labelled[label] if isinstance(label, LengthLabel) else label for label in labels]


class StageOutputs:
    """Gathers the outputs of a stage that is not the last. `key` tells it from the run's other stages."""

    def __init__(self, trace: Trace, inputs: StageInputs, key: Hashable) -> None:
        self._graph, self._orders, self._key = trace.graph, inputs.orders, key
        self._places = {value: place for place, value in enumerate(self._graph.inputs)}
        # Adding 0 applies the equalities that the stage has learnt.
        self._labels = {key_of(length + 0): label for label, length in inputs.labelled.items()}

    @property
    def values(self) -> list[Value]:
        return list(self._places)[len(self._graph.inputs) :]

    def place_of(self, value: Value) -> int:
        """Return its number among the inputs and then the outputs, to which it is added if it is new."""
        return self._places.setdefault(value, len(self._places))

    def carry(self, name: str, value: OnnxValue) -> CarriedValue:
        places: list[int] = []
        if isinstance(value, list):
            tensors = tuple(self._tensor(tensor, places) for tensor in value)
            return CarriedValue(name, CarriedType(type(value), tensors), places)
        return CarriedValue(name, CarriedType(None, (self._tensor(value, places),)), places)

    def _tensor(self, tensor: Tracer, places: list[int]) -> CarriedConstant | CarriedArray:
        value = self._graph.unrounded(tensor.value)
        if (data := value.data) is not None:
            identity = (data.dtype, data.shape, data.tobytes()) if data.size <= MOST_LENGTHS else id(data)
            return CarriedConstant(data, identity, tensor.dtype)
        places.append(self.place_of(value))
        elements = None if value.lengths is None else tuple(map(self._label, value.lengths.ravel()))
        return CarriedArray(
            tensor.dtype, tuple(map(self._label, value.shape)), self._orders.get(value), elements
        )

    def _label(self, length: int) -> int | LengthLabel:
        if not is_free(length := length + 0):
            return int(length)
        return self._labels.setdefault(
            key_of(length), LengthLabel(self._key, len(self._labels), nominal(length))
        )
