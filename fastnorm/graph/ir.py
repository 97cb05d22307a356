"""The graph: nodes that apply operators, and the typed values between them."""

from __future__ import annotations

import heapq
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.graph import constants
from fastnorm.operators.base import Operator, Options, like
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.shapes import ASSIGN, RESHAPE, SLICE, TRANSPOSE

COMMUTATIVE = frozenset({"add", "multiply", "maximum", "minimum"})
# A result of constants with more elements than this, and than they have, is computed at each run.
_LARGEST_FOLDED = 1 << 16
_RETURN = Operator("return", tuple, tuple)


class OutOfRange(ValueError, IndexError):
    """An index in a model's input or weights."""


def blamed(origin: str, error: Exception) -> ValueError:
    """What to raise in place of an error of a node that has an origin."""
    return (OutOfRange if isinstance(error, IndexError) else ValueError)(f"{origin}: {error}")


class Value:
    """An input, a constant (which has `data`) or a result of a node."""

    __slots__ = ("data", "like", "node", "users")

    def __init__(self, like: np.ndarray, node: Node | None = None, data: np.ndarray | None = None) -> None:
        self.like, self.node, self.data = like, node, data
        # Each with the places among its inputs where this value stands.
        self.users: dict[Node, list[int]] = {}

    @property
    def shape(self) -> Shape:
        return self.like.shape

    @property
    def dtype(self) -> np.dtype:
        return self.like.dtype

    def made_by(self, operator: Operator) -> Node | None:
        return self.node if self.node and self.node.operator is operator else None


class Node:
    __slots__ = ("alive", "inputs", "operator", "options", "origin", "position", "results")

    def __init__(
        self, operator: Operator, inputs: Sequence[Any], options: Options, position: tuple[int, int]
    ) -> None:
        self.operator, self.inputs, self.options, self.position = operator, list(inputs), options, position
        self.results: list[Value] = []
        self.alive = True
        self.origin: str | None = None  # what it was made for, such as a node of an ONNX file
        for place, value in enumerate(inputs):
            if value is not None:
                value.users.setdefault(self, []).append(place)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are not None, each once."""
        return [value for value in dict.fromkeys(self.inputs) if value is not None]


class Graph:
    """With `exact`, nothing is done to it that could change a bit of its results."""

    def __init__(self, exact: bool = False) -> None:
        self.exact = exact
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []  # as they were made, dead ones too
        self.end = Node(_RETURN, (), {}, (0, 0))
        self.finished = False
        # New nodes take the place in the program of the one that they replace.
        self.rewriting: Node | None = None
        self.origin: str | None = None  # of new nodes, unless they replace one
        self._known: dict[Hashable, list[Value]] = {}

    @property
    def outputs(self) -> list[Value]:
        return self.end.inputs

    def input(self, array: np.ndarray) -> Value:
        self.inputs.append(Value(like(array)))
        return self.inputs[-1]

    def constant(self, array: np.ndarray) -> Value:
        """`array` must never change."""
        return self._known.setdefault(constants.address(array), [Value(like(array), data=array)])[0]

    def add(self, operator: Operator, inputs: Sequence[Any], options: Options) -> list[Value]:
        found = operator.infer(*[value and value.like for value in inputs], **options)
        likes = found if isinstance(found, tuple) else (found,)
        if _folds(operator, inputs, likes[0]):
            return self._fold(operator, [value and value.data for value in inputs], options)
        if not self.exact and _only_reshapes(operator, inputs[0], likes[0], options):
            earlier = inputs[0].made_by(RESHAPE)
            operator, inputs, options = (
                RESHAPE,
                earlier.inputs if earlier else inputs,
                {"shape": likes[0].shape},
            )
            if inputs[0].shape == likes[0].shape:
                return [inputs[0]]
        # A rewrite changes nodes' inputs, and the repr of an assignment's key may leave out elements.
        # NumPy rounds the product of an array with itself differently from that of two equal ones.
        if self.finished or self.exact or operator is ASSIGN:
            return self.append(operator, inputs, options, likes)
        key = operator, repr(options), frozenset(inputs) if operator.name in COMMUTATIVE else tuple(inputs)
        if key not in self._known:
            self._known[key] = self.append(operator, inputs, options, likes)
        return self._known[key]

    def append(
        self, operator: Operator, inputs: Sequence[Any], options: Options, likes: Iterable[np.ndarray]
    ) -> list[Value]:
        """Add a node just as it is given."""
        number = len(self.nodes)
        node = Node(
            operator, inputs, options, (self.rewriting.position[0] if self.rewriting else number, number)
        )
        node.origin = self.rewriting.origin if self.rewriting else self.origin
        node.results = [Value(one, node) for one in likes]
        self.nodes.append(node)
        return node.results

    def _fold(self, operator: Operator, arrays: list[Any], options: Options) -> list[Value]:
        found = operator.run(*arrays, **options)
        if operator.is_view and np.may_share_memory(found, arrays[0]):
            return [self.constant(found)]
        results = found if isinstance(found, tuple) else (found,)
        return [self.constant(constants.interned(np.asarray(one), private=True)) for one in results]

    def finish(self, outputs: Sequence[Value]) -> None:
        self.end, self.finished = Node(_RETURN, outputs, {}, (len(self.nodes), 0)), True
        self.origin = None
        self._known.clear()
        self.drop_unused(self.nodes)

    def drop_unused(self, nodes: Iterable[Node | None]) -> None:
        """Drop those of `nodes` that nothing uses, and then what only they used."""
        waiting = list(nodes)
        while waiting:
            node = waiting.pop()
            if node and node.alive and not any(value.users for value in node.results):
                node.alive = False
                for value in node.operands:
                    del value.users[node]
                    waiting.append(value.node)

    def replace(self, old: Value, new: Value) -> None:
        users, old.users = old.users, {}
        for user, places in users.items():
            new.users.setdefault(user, []).extend(places)
            for place in places:
                user.inputs[place] = new

    def ordered(self) -> list[Node]:
        """The live nodes, in the program's order as far as their inputs allow."""
        missing = {
            node: sum(value.node is not None for value in node.operands) for node in self.nodes if node.alive
        }
        ready = sorted((node.position, node) for node, count in missing.items() if not count)
        order = []
        while ready:
            order.append(heapq.heappop(ready)[1])
            for user in (user for value in order[-1].results for user in value.users if user is not self.end):
                missing[user] -= 1
                if not missing[user]:
                    heapq.heappush(ready, (user.position, user))
        return order


def _folds(operator: Operator, inputs: Sequence[Any], result: np.ndarray) -> bool:
    if any(value and value.data is None for value in inputs):
        return False
    free = operator.is_view and operator is not RESHAPE
    return free or result.size <= max(
        _LARGEST_FOLDED, sum(constants.stored(one.data).size for one in inputs if one)
    )


def _only_reshapes(operator: Operator, x: Value, result: np.ndarray, options: Options) -> bool:
    if operator is TRANSPOSE:
        moved = [axis for axis in options["axes"] if x.shape[axis] != 1]
        return moved == sorted(moved)
    if operator is SLICE and any((getattr(part, "step", None) or 1) < 0 for part in options["key"]):
        return False
    return (operator.is_view or operator is CAST) and (result.size, result.dtype) == (x.like.size, x.dtype)
