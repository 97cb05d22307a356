"""The intermediate representation: a graph of nodes and values."""

from fastnorm.graph.ir.graph import MOST_LENGTHS, Graph
from fastnorm.graph.ir.nodes import Node, Value, are_constants, blamed

__all__ = ["MOST_LENGTHS", "Graph", "Node", "Value", "are_constants", "blamed"]
