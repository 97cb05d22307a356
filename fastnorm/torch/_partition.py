"""Cuts an ATen graph into segments that fastnorm runs, and the operators between them, which PyTorch does.

Nodes get stages: even ones are segments, and odd ones are PyTorch's. Views and lengths have no stage, and
are made again on each side that reads them. So only whole tensors cross, in the strides that eager PyTorch
would give them, and results share memory just as they would there.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial

import torch
from torch import fx

from fastnorm.runtime.precision import QUANTIZING
from fastnorm.torch._captured import is_view
from fastnorm.torch._compat import GraphFunction, is_higher_order, mutates, tree_leaves
from fastnorm.torch._deciding import mark_deciding
from fastnorm.torch._half_types import mark_wide_results
from fastnorm.torch._report import reported
from fastnorm.torch._segment import Segment
from fastnorm.torch._tensors import example_of, tensors_in
from fastnorm.torch._translator import Trials, is_length

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_COPY = torch.ops.aten.copy_.default
_IN_PLACE = {
    torch.ops.aten.index_copy.default: torch.ops.aten.index_copy_.default,
    torch.ops.aten.index_put.default: torch.ops.aten.index_put_.default,
}
_GIVEN_KINDS = "placeholder", "get_attr"


def _is_random(node: fx.Node) -> bool:
    # That attention has the tag for its dropout, which it does not take on the CPU.
    return node.target is not _ATTENTION and torch.Tag.nondeterministic_seeded in getattr(
        node.target, "tags", ()
    )


def _written_inputs(graph: fx.Graph) -> list[fx.Node]:
    return [node.args[0] for node in graph.nodes if mutates(node)]


def _is_returned(node: fx.Node) -> bool:
    """Whether the node or a view of it is a result."""
    return any(
        user.op == "output"
        or ((_shares_memory(user) or user.target is operator.getitem) and _is_returned(user))
        for user in node.users
    )


def _write_in_place(graph: fx.Graph) -> None:
    """AOTAutograd makes two whole copies of a write into an input, such as a cache of keys."""
    for copy in graph.find_nodes(op="call_function", target=_COPY):
        target, changed = copy.args[:2]
        if (
            changed.target in _IN_PLACE
            and target.op == "placeholder"
            and set(target.users) == {copy, changed}
            and changed.args[0] is target
            and target not in tree_leaves(changed.args[1:])
            and not _is_returned(changed)
        ):
            changed.target = _IN_PLACE[changed.target]
            copy.replace_all_uses_with(changed)
            graph.erase_node(copy)


def has_effects(aten: fx.Graph) -> bool:
    """Whether running the graph one more time could be noticed."""
    return any(mutates(node) or _is_random(node) or is_higher_order(node) for node in aten.nodes)


def _shares_memory(node: fx.Node) -> bool:
    return is_view(node) or node.target is torch.ops.aten._unsafe_view.default


def _has_fixed_shape(node: fx.Node) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and all(type(length) is int for length in example.shape)


class _Stages:
    """The stage of each node, and the reason why PyTorch runs each of its own."""

    def __init__(self, graph: fx.Graph, weights: Collection[fx.Node]) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self.of: dict[fx.Node, int] = {}
        # These nodes follow from weights and lengths alone. Each segment makes its own, to fold them.
        self.constant = set(weights)
        self._ready: dict[fx.Node, int] = {}
        self._trials = Trials()
        self._latest = 1  # PyTorch's nodes keep their order, since they may have effects
        for node in graph.nodes:
            self._ready[node] = max(map(self._ready.__getitem__, node.all_input_nodes), default=0)
            if node.op == "call_function":
                self._place(node, self._ready[node])
            elif node.op == "placeholder" and isinstance(example_of(node), torch.SymInt):
                self.constant.add(node)

    def _place(self, node: fx.Node, earliest: int) -> None:
        source = node.args[0] if node.target is operator.getitem else node
        if source is not node:
            if source in self.of:
                self.of[node] = earliest
        elif reason := self._trials.refusal(node):
            # A write comes after all that read what it overwrites.
            earliest = max(self._ready.values()) if mutates(node) else earliest
            self._latest = max(self._latest, earliest | 1)
            self.reasons[node], self.of[node] = reason, self._latest
        elif not (_shares_memory(node) or is_length(node)):
            self.of[node] = earliest + earliest % 2
        self._ready[node] = self.of.get(node, earliest)
        if source not in self.reasons and self.constant.issuperset(node.all_input_nodes):
            self.constant.add(node)

    def is_computed_in(self, stage: int, node: fx.Node) -> bool:
        return node.op not in _GIVEN_KINDS and (self.of.get(node, stage) == stage or node in self.constant)


def _reach(
    nodes: Iterable[fx.Node], is_inside: Callable[[fx.Node], bool]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """Return the nodes with all that they need inside, and what those read from outside."""
    inside, outside, waiting = set(nodes), set(), list(nodes)
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if not is_inside(source):
                outside.add(source)
            elif source not in inside:
                inside.add(source)
                waiting.append(source)
    return inside, outside


def _fallbacks(stages: _Stages) -> list[str]:
    """Arithmetic on numbers, and the copies into inputs that a model asks for, are not worth a line."""
    return [
        f"{node.target}: {reason}"
        for node, reason in stages.reasons.items()
        if node.target is not _COPY and tensors_in(example_of(node))
    ]


def partitioned(module: fx.GraphModule, static: Collection[int], precision: str) -> GraphFunction:
    """`static` are the places of the parameters and buffers among the inputs."""
    _write_in_place(graph := module.graph)
    mark_wide_results(graph)
    if precision in QUANTIZING:
        mark_deciding(graph)
    inputs, position = graph.find_nodes(op="placeholder"), {node: at for at, node in enumerate(graph.nodes)}
    candidates = [*(inputs[at] for at in static), *graph.find_nodes(op="get_attr")]
    weights = set(filter(_has_fixed_shape, candidates)) - set(_written_inputs(graph))
    stages = _Stages(graph, weights)
    by_stage: dict[int, list[fx.Node]] = defaultdict(list)
    for node, stage in stages.of.items():
        by_stage[stage].append(node)

    def ordered(nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=position.__getitem__)

    # Segments are made from the last stage back, so that each knows what the later ones read.
    in_pytorch = [graph.output_node(), *(node for node, stage in stages.of.items() if stage % 2)]
    needed = _reach(in_pytorch, lambda node: node not in stages.of)[1]
    segments = {}
    for stage in sorted((stage for stage in by_stage if not stage % 2), reverse=True):
        if outputs := [node for node in by_stage[stage] if node in needed]:
            inside, outside = _reach(outputs, partial(stages.is_computed_in, stage))
            needed |= outside
            sources = ordered(outside & weights), ordered(outside - weights)
            segments[stage] = Segment(*sources, ordered(inside), outputs, precision)

    outer = fx.Graph()
    made = {node: outer.node_copy(node) for node in inputs}

    def value(node: fx.Node) -> fx.Node:
        if node not in made:
            made[node] = outer.node_copy(node, value)
        return made[node]

    for stage in sorted(by_stage):
        if stage % 2:
            for node in by_stage[stage]:
                value(node)
        elif segment := segments.get(stage):
            arguments = tuple(list(map(value, nodes)) for nodes in (segment.weights, segment.inputs))
            results = outer.call_function(segment.run, arguments)
            for at, node in enumerate(segment.outputs):
                made[node] = outer.call_function(operator.getitem, (results, at))
    outer.node_copy(graph.output_node(), value)
    return reported(fx.GraphModule(module, outer).forward, _fallbacks(stages))
