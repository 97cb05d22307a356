"""Nodes that apply operators, and the typed values between them."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic

import numpy as np

from fastnorm.arrays.arguments import Shape
from fastnorm.arrays.memory import Order, dense_strides
from fastnorm.arrays.region import Region
from fastnorm.graph.weights import constants
from fastnorm.operators.base import Operator, Options, Traced
from fastnorm.operators.chains import Chain
from fastnorm.runtime.budget import Budget

if TYPE_CHECKING:
    from fastnorm.graph.ir.graph import Graph

# The inputs of a node. Only its operator knows which of them may be None.
Inputs = Sequence["Value | Any"]


class OutOfRange(ValueError, IndexError):
    """An index in a model's input or weights is out of range."""


def blamed(origin: str, error: Exception) -> ValueError:
    """Return what to raise in place of an error of a node that has an origin."""
    return (OutOfRange if isinstance(error, IndexError) else ValueError)(f"{origin}: {error}")


class Value:
    """An input, a result of a node, a constant (which has `data`) or a small array of `lengths`."""

    __slots__ = ("data", "dtype", "lengths", "like", "node", "rounded_to", "shape", "users")

    def __init__(self, like: np.ndarray, node: Node | None = None, data: np.ndarray | None = None) -> None:
        self.like, self.node, self.data = like, node, data
        self.shape: Shape = like.shape
        self.dtype: np.dtype = like.dtype
        self.rounded_to = like.dtype  # for a constant that was widened, the dtype that it had
        self.lengths: np.ndarray | None = None  # of objects, each an int or a Length
        # Each user maps to the places among its inputs where this value stands.
        self.users: dict[Node, list[int]] = {}

    @property
    def elements(self) -> np.ndarray | None:
        """The elements, if they are known before any step runs."""
        return self.lengths if self.data is None else self.data

    @property
    def constant(self) -> np.ndarray:
        """The `data` of a value that is known to be a constant."""
        assert self.data is not None
        return self.data

    @property
    def has_one_use(self) -> bool:
        """Whether a single node reads it, and does so only once."""
        return len(self.users) == 1 and sum(map(len, self.users.values())) == 1

    def laid_out(self, order: Order | None = None) -> Region:
        """Return a dense region for it, on which views can be tried without any memory."""
        return Region(self.shape, self.dtype, dense_strides(self.shape, self.dtype.itemsize, order), self)

    def made_by(self, operator: Operator[Options]) -> Node[Options] | None:
        return self.node if self.node and self.node.operator is operator else None


def are_constants(values: Iterable[Value | None]) -> bool:
    """Return whether all that are given are constants."""
    return all(value is None or value.data is not None for value in values)


class Node(Generic[Options]):
    """An application of an operator. The further operands of its `epilogue` follow its own inputs."""

    __slots__ = (
        "alive",
        "avoids_bytes",
        "bodies",
        "decides",
        "epilogue",
        "inputs",
        "operator",
        "options",
        "origin",
        "position",
        "results",
    )

    def __init__(
        self, operator: Operator[Options], inputs: Inputs, options: Options, position: tuple[int, int]
    ) -> None:
        self.operator, self.inputs, self.options, self.position = operator, list(inputs), options, position
        self.results: list[Value] = []
        self.epilogue: Chain | None = None
        self.bodies: Sequence[Graph] = ()
        self.alive = True
        self.decides = False  # it keeps the default precision under "fast"; see graph/passes/deciding.py
        self.avoids_bytes = False  # "int8" treats it as "fast" does; see graph/passes/outer_layers.py
        self.origin: str | None = None  # what it was made for, such as a node of an ONNX file
        for place, value in enumerate(inputs):
            if value is not None:
                value.users.setdefault(self, []).append(place)

    @property
    def source(self) -> Value:
        """The first input."""
        return self.inputs[0]

    @property
    def parameters(self) -> Inputs:
        """The inputs after the first, such as a weight and a bias. Any of them may be None."""
        return self.inputs[1:]

    def input(self, name: str) -> Value:
        """Return the input of that name, which must be given."""
        return self.inputs[self.operator.inputs.index(name)]

    def optional(self, name: str) -> Value | None:
        """Return the input of that name, or None if it is not given or the operator has none."""
        return self.input(name) if name in self.operator.inputs else None

    def inputs_with(self, **changes: Value | Traced | None) -> list[Value | Traced | None]:
        """Return the inputs, with the named ones replaced."""
        inputs = self.inputs.copy()
        for name, value in changes.items():
            inputs[self.operator.inputs.index(name)] = value
        return inputs

    @property
    def own_count(self) -> int:
        """How many of the inputs are the operator's, and not the epilogue's."""
        return len(self.inputs) - (len(self.epilogue.dtypes) - 1 if self.epilogue else 0)

    @property
    def epilogue_operands(self) -> list[Value]:
        return self.inputs[self.own_count :]

    @property
    def weights(self) -> list[Value | None]:
        """The inputs that its operator packs."""
        return list(map(self.optional, self.operator.packs))

    @property
    def has_constant_weights(self) -> bool:
        return are_constants(self.weights)

    def prepare(self, budget: Budget | None) -> constants.Preparation | None:
        """Return the packed weights, if they are constants."""
        if not (self.operator.prepare and self.has_constant_weights):
            return None
        weights = [weight.data if weight else None for weight in self.weights]
        return constants.preparation(self.operator, self.source.like, weights, self.options, budget)

    @property
    def operands(self) -> list[Value]:
        """The inputs that are not None, each once."""
        return list(filter(None, dict.fromkeys(self.inputs)))


def in_order(nodes: Iterable[Node]) -> list[Node]:
    """Return the live nodes, each after those that make its inputs."""
    order: dict[Node, None] = {}
    held_up: dict[Node, list[Node]] = {}  # by a node that comes later in the program
    released: list[tuple[tuple[int, int], Node]] = []
    waiting = sorted(filter(attrgetter("alive"), nodes), key=attrgetter("position"), reverse=True)
    while released or waiting:
        node = heapq.heappop(released)[1] if released else waiting.pop()
        for value in node.inputs:
            if value and value.node and value.node not in order:
                held_up.setdefault(value.node, []).append(node)
                break
        else:
            order[node] = None
            for user in held_up.pop(node, ()):
                heapq.heappush(released, (user.position, user))
    return list(order)
