"""Places in a graph's list of nodes, and which values are still live there."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from fastnorm.onnx.ir import OnnxNode


@dataclass(eq=False)
class NodeList:
    """The nodes of a graph, or those that are inlined in place of one of its nodes."""

    nodes: Sequence[OnnxNode]
    outputs: Sequence[str] = ()
    # The rest describes inlined nodes.
    after: Position | None = None
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    key: Hashable = None

    @cached_property
    def last_reads(self) -> dict[str, int]:
        reads = {name: number for number, node in enumerate(self.nodes) for name in node.inputs if name}
        return reads | dict.fromkeys(self.outputs, len(self.nodes))


class Position(NamedTuple):
    """The place before a node, or the graph's end. Making the next takes constant time."""

    within: NodeList
    number: int = 0

    @property
    def node(self) -> OnnxNode | None:
        nodes = self.within.nodes
        return nodes[self.number] if self.number < len(nodes) else None

    @property
    def key(self) -> Hashable:
        """Equal for the same place, however often its nodes were inlined."""
        return self.within.key, self.number

    def advanced(self) -> Position:
        within, number = self
        return (
            within.after if within.after and number + 1 == len(within.nodes) else Position(within, number + 1)
        )

    def inlining(
        self, nodes: Sequence[OnnxNode], weights: Mapping[str, np.ndarray], label: Hashable
    ) -> Position:
        """Put `nodes` in place of the node here. `label` tells them from others that could replace it."""
        if not nodes:
            return self.advanced()
        weights = {**self.within.weights, **weights} if weights else self.within.weights
        return Position(NodeList(nodes, (), self.advanced(), weights, (self.key, label)))

    def is_live(self, name: str) -> bool:
        """Whether a node from here on reads the value, or the graph returns it."""
        within = self.within
        if within.last_reads.get(name, -1) >= self.number:
            return True
        return within.after is not None and within.after.is_live(name)
