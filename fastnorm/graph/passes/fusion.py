"""Joins elementwise nodes into programs, and gives each program to the step before it if that takes one."""

from collections.abc import Sequence

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import FLOAT32, FLOAT64, NEGATIVE_SLOPE
from fastnorm.graph.ir import Graph, Node, Value
from fastnorm.graph.rules import folding
from fastnorm.launch.elementwise import machine
from fastnorm.launch.elementwise.machine import Term
from fastnorm.operators.chains import CHAIN, Chain
from fastnorm.operators.options import ActivationOptions

# The machine gives this compute type to a term that it can run in any of its types.
_ANY_TYPE = np.dtype(bool)


def _compute_type(node: Node) -> np.dtype | None:
    result = node.results[0]
    if not node.operator.term or result.like.ndim > MOST_AXES or result.like.size == 0:
        return None
    return machine.compute_type(node.operator.term, [value.dtype for value in node.inputs], result.dtype)


def _is_number(value: Value) -> bool:
    return value.data is not None and value.data.size == 1


class _Group:
    """Nodes of one shape, of which only the last is read from outside."""

    def __init__(self, last: Node, compute: np.dtype) -> None:
        self.nodes, self.compute = [last], compute
        self.inputs = dict.fromkeys(last.operands)

    def takes(self, node: Node, compute: np.dtype) -> bool:
        result = node.results[0]
        inputs = {value: None for value in (*self.inputs, *node.operands) if value is not result}
        numbers = sum(map(_is_number, inputs))
        if (
            (compute != self.compute and _ANY_TYPE not in (compute, self.compute))
            or result.shape != self.nodes[0].results[0].shape
            or len(inputs) - numbers > machine.MOST_OPERANDS
            or len(self.nodes) + 1 + numbers > machine.MOST_TERMS
        ):
            return False
        self.nodes.append(node)
        self.inputs, self.compute = inputs, compute if self.compute == _ANY_TYPE else self.compute
        return True

    def chain(self, operands: Sequence[Value]) -> Chain:
        places = {value: place for place, value in enumerate(operands)}
        terms: list[Term] = []

        def add(value: Value, term: Term) -> None:
            places[value] = len(operands) + len(terms)
            terms.append(term)

        for node in reversed(self.nodes):
            for value in node.operands:
                if value not in places and value.data is not None:
                    add(value, Term("constant", (), value.dtype, value.data.item()))
            arguments = tuple(places[operand] for operand in node.inputs)
            slope = (
                node.options.negative_slope if isinstance(node.options, ActivationOptions) else NEGATIVE_SLOPE
            )
            add(node.results[0], Term(str(node.operator.term), arguments, node.results[0].dtype, slope))
        return Chain(
            terms,
            [operand.dtype for operand in operands],
            FLOAT32 if self.compute == _ANY_TYPE else self.compute,
        )


def _groups(nodes: Sequence[Node]) -> list[_Group]:
    groups: list[_Group] = []
    group_of: dict[Node, _Group] = {}
    for node in reversed(nodes):
        if (compute := _compute_type(node)) is not None:
            group, *others = {group_of.get(user) for user in node.results[0].users}
            if others or not (group and group.takes(node, compute)):
                groups.append(group := _Group(node, compute))
            group_of[node] = group
    return groups[::-1]


def _works_near_zero(node: Node) -> bool:
    """Return whether the node's constants suggest subnormal values, which a layer's epilogue flushes."""
    constants = [value.data for value in node.operands if value.data is not None and value.dtype == FLOAT32]
    if node.operator.term in ("multiply", "divide"):
        return any(map(folding.is_extreme, constants))
    return any(array.size == 1 and folding.is_lost_in(array, 0) for array in constants)


def _hosts(value: Value, group: _Group) -> bool:
    node, result = value.node, group.nodes[0].results[0]
    return bool(
        node
        and node.operator.takes_epilogue
        and len(node.results) == 1
        and node.epilogue is None
        and value.shape == result.shape
        and value.dtype == result.dtype == group.compute in (FLOAT32, FLOAT64)
        and all(user in group.nodes for user in value.users)
        and not (node.operator.prepare and any(map(_works_near_zero, group.nodes)))
    )


def fuse(graph: Graph) -> None:
    for group in _groups(graph.ordered()):
        last = graph.rewriting = group.nodes[0]
        # Earlier groups have been replaced since this one was found.
        inputs = dict.fromkeys(value for node in group.nodes[::-1] for value in node.operands)
        operands = [value for value in inputs if value.node not in group.nodes and not _is_number(value)]
        likes = [last.results[0].like]
        if host := next((value for value in reversed(operands) if _hosts(value, group)), None):
            assert host.node is not None
            operands.remove(host)
            extended, epilogue = [*host.node.inputs, *operands], group.chain([host, *operands])
            graph.rewriting = host.node
            (made,) = graph.append(host.node.operator, extended, host.node.options, likes, epilogue)
        else:
            (made,) = graph.append(CHAIN, operands, group.chain(operands), likes)
        graph.replace(last.results[0], made)
        graph.drop_unused([last])
    graph.rewriting = None
