"""The graph, which simplifies each node as it is added."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from operator import attrgetter

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, is_float, is_half
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.lengths import Scope, is_free, is_modest, key_of, lengths_in
from fastnorm.arrays.memory import order_of
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW
from fastnorm.graph.ir.nodes import Inputs, Node, Value, in_order
from fastnorm.graph.ir.origins import Merges
from fastnorm.graph.weights import constants
from fastnorm.graph.weights.copies import WeightCopies
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.matmul.narrowing import FEWEST_NARROW
from fastnorm.operators.base import Operator, Options, Typed, like, only_in_plans
from fastnorm.operators.chains import Chain
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import CastOptions, KeyOptions, ShapeOptions, TransposeOptions
from fastnorm.operators.products import MATMUL
from fastnorm.operators.quantized import NIBBLE_PRODUCT
from fastnorm.operators.shapes import ASSIGN, RESHAPE, TRANSPOSE
from fastnorm.runtime.budget import Budget
from fastnorm.runtime.precision import PRECISIONS, demand

# A result of constants with more elements than this, and than they have, is computed at each run.
_LARGEST_FOLDED = 1 << 16
# Longer arrays that are made of lengths are computed at each run.
MOST_LENGTHS = 64
_shape, _itemsize, _users = attrgetter("shape"), attrgetter("itemsize"), attrgetter("users")
_RETURN = Operator[None]("return", only_in_plans, only_in_plans, inputs=("*outputs",))


def _stays_narrow(operator: Operator, inputs: Inputs) -> bool:
    """Whether the last input is the weight of a linear layer, which widens it as it reads it."""
    if operator is not MATMUL:
        return False
    x, weight = inputs
    is_matrix = weight.data is not None and weight.like.ndim == 2 and weight.like.size >= FEWEST_NARROW
    return is_matrix and x.data is None and (x.dtype == FLOAT32 or is_half(x.dtype))


class Graph:
    """Nothing is done to an `exact` graph that could change a bit of its results.

    If it `widens`, results of the half types are computed and passed on in float32. Every free length of
    a value is at least 1, but for the tokens of a decoder's past, which is an input.
    """

    def __init__(
        self,
        exact: bool = False,
        widens: bool = False,
        scope: Scope | None = None,
        budget: Budget | None = None,
        shelf: Shelf | None = None,
    ) -> None:
        self.shelf, self.weight_copies = shelf, WeightCopies()
        self.exact, self.widens, self.scope, self.budget = exact, widens, scope or Scope(), budget
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []  # as they were made, dead ones too
        self.end = Node(_RETURN, (), None, (0, 0))
        self.finished = False
        self._precisions: set[str] = set()
        # New nodes take the place in the program of the one that they replace.
        self.rewriting: Node | None = None
        self.origin: str | None = None  # of new nodes, unless they replace one
        self.deciding = False  # likewise
        self.merges = Merges()
        self._known: dict[Hashable, list[Value]] = {}
        self._added: dict[Hashable, tuple[list[Value], object]] = {}
        self._order: list[Node] | None = None  # until the graph changes
        self._unrounded: dict[Value, Value] = {}

    @property
    def outputs(self) -> list[Value]:
        return self.end.inputs

    @property
    def precision(self) -> str:
        """The highest precision that any node was added under."""
        return next((name for name in PRECISIONS if name in self._precisions), "default")

    def input(self, array: Typed) -> Value:
        self.inputs.append(Value(like(array)))
        return self.inputs[-1]

    def constant(self, array: np.ndarray) -> Value:
        """`array` must never change."""
        key = constants.address(array)
        if not (known := self._known.get(key)):
            known = self._known[key] = [Value(like(array), data=array)]
        if self.shelf:
            self.shelf.fetch_for(known[0], array)
        return known[0]

    def of_lengths(self, lengths: np.ndarray, dtype: np.dtype) -> Value:
        """Return the value for an array of objects, each an int or a Length."""
        if dtype.kind == "b" or not is_free(*lengths.ravel()):
            return self.constant(constants.interned(lengths.astype(dtype), private=True))
        # Equal arrays are one value, so that every layer's mask is the same few steps.
        key = dtype, lengths.shape, key_of(lengths.ravel().tolist())
        if key not in self._known:
            self._known[key] = [Value(like(np.empty(lengths.shape, dtype)))]
            self._known[key][0].lengths = lengths
        return self._known[key][0]

    def unrounded(self, value: Value) -> Value:
        return self._unrounded.get(value, value)

    def add(self, operator: Operator[Options], inputs: Inputs, options: Options) -> list[Value]:
        self._precisions.add(demand.precision)
        # Each layer of a model repeats the same arithmetic on shapes, which is then not even inferred.
        return self._once(self._simplified, operator, inputs, options)

    def add_with_bodies(
        self,
        operator: Operator[Options],
        inputs: Sequence[Value | None],
        options: Options,
        bodies: Sequence[Graph],
    ) -> list[Value]:
        self._precisions.add(demand.precision)
        results = [[value.like for value in body.outputs] for body in bodies]
        likes = operator.infer(options, *[value and value.like for value in inputs], bodies=results)
        if self.scope.atoms and lengths_in(list(map(_shape, likes))):
            likes = map(_settled, likes)
        return self.append(operator, inputs, options, likes, bodies=bodies)

    def _once(
        self,
        make: Callable[..., list[Value]],
        operator: Operator[Options],
        inputs: Inputs,
        options: Options,
    ) -> list[Value]:
        # A rewrite changes nodes' inputs, and the repr of an assignment's key may leave out elements.
        # NumPy rounds the product of an array with itself differently from that of two equal ones.
        if self.finished or self.exact or operator is ASSIGN:
            return make(operator, inputs, options)
        key = operator, key_of(options), frozenset(inputs) if operator.commutes else tuple(inputs)
        if not (known := self._added.get(key)):
            # The key may name an option by its address.
            known = self._added[key] = make(operator, inputs, options), options
        return known[0]

    def _simplified(self, operator: Operator[Options], inputs: Inputs, options: Options) -> list[Value]:
        operands: list[np.ndarray | None] = []
        are_constants, has_lengths, has_16_bits = True, False, False
        for value in inputs:
            operands.append(value.like if value else None)
            if value:
                are_constants &= value.data is not None
                has_lengths |= value.lengths is not None
                has_16_bits |= value.dtype.itemsize == 2
        found = operator.infer(options, *operands)
        likes = found if isinstance(found, tuple) else (found,)
        may_widen = self.widens and not self.finished and (has_16_bits or 2 in map(_itemsize, likes))
        if may_widen and (made := self._widened(operator, inputs, options, likes)):
            return made
        if self.scope.atoms and lengths_in((options, *map(_shape, likes))):
            # A decoder's past stays free to be empty, since attention may take over its widening.
            may_be_empty = operator is CAST and is_half(inputs[0].dtype) and inputs[0].node is None
            likes = likes if may_be_empty else tuple(map(_settled, likes))
        elif are_constants and self._folds(operator, inputs, likes):
            if not any(result.size for result in likes):
                # NumPy would still walk along the other axes, which may be of any length.
                return [self.constant(np.empty(result.shape, result.dtype)) for result in likes]
            return self._fold(operator, inputs, options)
        elif has_lengths and (lengths := self._from_lengths(operator, inputs, options, likes[0])):
            return [lengths]
        if self.exact or not (operator.is_view or operator.term == "astype"):
            return self.append(operator, inputs, options, likes)
        return self._merged_view(operator, inputs[0], options, likes[0])

    def _merged_view(self, operator: Operator, x: Value, options: object, result: np.ndarray) -> list[Value]:
        """Add a view or a cast. Transposes in a row become one, and so do views that only reshape."""
        if isinstance(options, TransposeOptions) and (transpose := x.made_by(TRANSPOSE)):
            x, earlier_axes = transpose.source, transpose.options.axes
            options = TransposeOptions(tuple(earlier_axes[axis] for axis in options.axes))
        with self.scope.cautious():
            if _only_reshapes(x, result, options):
                x = reshape.source if (reshape := x.made_by(RESHAPE)) else x
                operator, options = RESHAPE, ShapeOptions(result.shape)
                if x.shape == result.shape:
                    return [x]
        return self._once(partial(self.append, likes=(result,)), operator, [x], options)

    def append(
        self,
        operator: Operator[Options],
        inputs: Inputs,
        options: Options,
        likes: Iterable[np.ndarray],
        epilogue: Chain | None = None,
        bodies: Sequence[Graph] = (),
    ) -> list[Value]:
        """Add a node just as it is given."""
        number, replaced = len(self.nodes), self.rewriting
        node = Node(operator, inputs, options, (replaced.position[0] if replaced else number, number))
        node.epilogue, node.bodies = epilogue, bodies
        node.origin = replaced.origin if replaced else self.origin
        node.decides = replaced.decides if replaced else self.deciding
        for result in likes:
            node.results.append(Value(result, node))
        self.nodes.append(node)
        self._order = None
        return node.results

    def _widened(
        self,
        operator: Operator[Options],
        inputs: Inputs,
        options: Options,
        likes: Sequence[np.ndarray],
    ) -> list[Value] | None:
        # This product widens its weights' scales as it reads them.
        scales = inputs[operator.inputs.index("scales")] if operator is NIBBLE_PRODUCT else None
        for typed in (*inputs, *likes):
            if (
                typed is not None
                and typed is not scales
                and typed.dtype.itemsize == 2
                and is_float(typed.dtype)
            ):
                break
        else:
            return None
        unrounded = [value and self.unrounded(value) for value in inputs]
        if operator.term == "astype":
            if operator is not CAST or not is_half(likes[0].dtype):
                return None if unrounded[0] is inputs[0] else self.add(operator, unrounded, options)
            wide = self.add(CAST, unrounded, CastOptions(FLOAT32))
        elif operator.moves and unrounded == list(inputs):
            return None
        elif _stays_narrow(operator, unrounded):
            x, weight = unrounded
            if x.dtype == FLOAT32 and unrounded == list(inputs):
                return None
            x = x if x.dtype == FLOAT32 else self.add(CAST, [x], CastOptions(FLOAT32))[0]
            wide = self.add(operator, [x, weight], options)
        else:
            # NumPy's functions of bytes give float16.
            of_bytes = not any(operand and is_half(operand.dtype) for operand in inputs)
            if of_bytes and not operator.term:
                return None
            inputs = [
                self.add(CAST, [operand], CastOptions(FLOAT32))[0]
                if operand and operand is not scales and (of_bytes or is_half(operand.dtype))
                else operand
                for operand in unrounded
            ]
            wide = self.add(operator, inputs, options)
        return [self._rounded(value, result.dtype) for value, result in zip(wide, likes)]

    def _rounded(self, wide: Value, dtype: np.dtype) -> Value:
        """Return the value in its declared half type, which only the graph's outputs read."""
        if wide.dtype == dtype:
            return wide
        if (wide, dtype) not in self._known:
            if wide.data is None or wide.data.size > _LARGEST_FOLDED:
                (value,) = self.append(CAST, [wide], CastOptions(dtype), [like(wide, dtype)])
            else:
                value = Value(like(wide, dtype), data=wide.data.astype(dtype))
            self._known[wide, dtype], self._unrounded[value] = [value], wide
        return self._known[wide, dtype][0]

    def _folds(self, operator: Operator, inputs: Inputs, likes: Sequence[np.ndarray]) -> bool:
        if not operator.runs_eagerly:
            return False
        if operator.is_view and (operator is not RESHAPE or inputs[0].constant.flags.c_contiguous):
            return True
        stored = sum(unbroadcast(value.constant).size for value in dict.fromkeys(inputs) if value)
        return likes[0].size <= max(_LARGEST_FOLDED, stored) and (
            self.budget is None or self.budget.has_room(sum(result.nbytes for result in likes))
        )

    def _fold(self, operator: Operator, inputs: Inputs, options: object) -> list[Value]:
        if operator is CAST and is_half(inputs[0].dtype) and options == CastOptions(FLOAT32):
            return [self._widened_constant(inputs[0].constant)]
        found = operator.run(options, *[value and value.data for value in inputs])
        if operator.is_view and np.may_share_memory(found, inputs[0].constant):
            return [self.constant(found)]
        return [self.made(np.asarray(result)) for result in (found if isinstance(found, tuple) else (found,))]

    def _widened_constant(self, half: np.ndarray) -> Value:
        """The kernel is quicker than NumPy, but an exact graph owes NumPy's memory order."""
        copy = half.astype(FLOAT32) if self.exact else copied(NOW, half, FLOAT32, order_of(half))
        wide = self.made(np.asarray(copy))
        wide.rounded_to = half.dtype
        if self.shelf:
            self.shelf.note_part(half, wide.constant)
        return wide

    def made(self, array: np.ndarray) -> Value:
        """Add a constant for a new array, which nothing else holds."""
        array = constants.interned(array, private=True, shelf=self.shelf)
        if self.shelf:
            self.shelf.adopt([array])
        if self.budget:
            self.budget.hold(array)
        return self.constant(array)

    def _from_lengths(
        self, operator: Operator[Options], inputs: Inputs, options: Options, result: np.ndarray
    ) -> Value | None:
        """Arithmetic on shapes, as exporters write it, takes no step."""
        known = [elements for value in inputs if value and (elements := value.elements) is not None]
        if not operator.on_lengths or len(known) < len(inputs):
            return None
        if any(
            array.dtype.kind not in "bi" or array.size > MOST_LENGTHS
            for array in (result, *(value.like for value in inputs))
        ):
            return None
        try:
            found = operator.on_lengths(options, *[elements.astype(object) for elements in known])
        except ArithmeticError:
            return None
        if found is NotImplemented:
            return None
        lengths = np.empty(result.shape, object)
        if isinstance(found, np.ndarray):
            lengths[...] = found
        else:
            lengths[()] = found
        if result.dtype.kind == "i":
            limit = 1 << 8 * result.itemsize - 1
            # A step is always right, so choosing one takes no guard.
            if not all(
                is_modest(length) and -limit <= self.scope.value(length) < limit for length in lengths.ravel()
            ):
                return None
            if not all(-limit <= length < limit for length in lengths.ravel()):  # guards against overflow
                return None
        return self.of_lengths(lengths, result.dtype)

    def finish(self, outputs: Sequence[Value]) -> None:
        self.end, self.finished = Node(_RETURN, outputs, None, (len(self.nodes), 0)), True
        self.origin, self.deciding = None, False
        self._known.clear()
        self._added.clear()
        self._unrounded.clear()
        self.drop_unused(self.nodes)

    def clear(self) -> None:
        """Break its cycles, so that constants which no plan needs are freed at once."""
        for node in (*self.nodes, self.end):
            for value in filter(None, node.inputs + node.results):
                value.users, value.node = {}, None
            node.inputs, node.results = [], []
        self.nodes, self._order = [], None
        self._known.clear()

    def drop_unused(self, nodes: Iterable[Node | None]) -> None:
        """Drop those of `nodes` that nothing uses, and then what only they used."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node and node.alive and not any(map(_users, node.results)):
                node.alive, self._order = False, None
                if self.rewriting:
                    self.merges.note(node, self.rewriting)
                for value in node.inputs:
                    if value and value.users.pop(node, None):
                        waiting.append(value.node)

    def replace(self, old: Value, new: Value) -> None:
        users, old.users, self._order = old.users, {}, None
        for user, places in users.items():
            new.users.setdefault(user, []).extend(places)
            for place in places:
                user.inputs[place] = new

    def ordered(self) -> list[Node]:
        """The live nodes, in the program's order as far as their inputs allow."""
        if self._order is None:
            self._order = in_order(self.nodes)
        return self._order.copy()


def _settled(result: np.ndarray) -> np.ndarray:
    """A length that is 0 in the call at hand is so in all that take the plan."""
    shape, is_negative = [], False
    for length in result.shape:
        if length > 0:
            shape.append(length + 0)
        else:
            shape.append(int(length))
            is_negative |= shape[-1] < 0
    if is_negative:
        raise ValueError(f"shape {tuple(map(int, shape))} has a negative length")
    return placeholder(shape, result.dtype)


def _only_reshapes(x: Value, result: np.ndarray, options: object) -> bool:
    if isinstance(options, TransposeOptions):
        moved = [axis for axis in options.axes if x.shape[axis] != 1]
        return moved == sorted(moved)
    if isinstance(options, KeyOptions) and any(
        (getattr(part, "step", None) or 1) < 0 for part in options.key
    ):
        return False
    return result.dtype == x.dtype and result.size == x.like.size
