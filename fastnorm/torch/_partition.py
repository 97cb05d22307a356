"""Cuts an ATen graph into segments that fastnorm runs, and the operators between them, which PyTorch does.

Nodes get stages: even ones are segments, and odd ones are PyTorch's. Views and lengths have no stage, and
are made again on each side that reads them. So only whole tensors cross, in the strides that eager PyTorch
would give them, and results share memory just as they would there.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from fastnorm.torch._report import reported
from fastnorm.torch._segment import Segment
from fastnorm.torch._translator import example_of, is_length, refusal

_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_COPY = torch.ops.aten.copy_.default
_GIVEN = "placeholder", "get_attr"


def is_random(node: fx.Node) -> bool:
    # That attention has the tag for its dropout, which it does not take on the CPU.
    return node.target is not _ATTENTION and torch.Tag.nondeterministic_seeded in getattr(
        node.target, "tags", ()
    )


def written_inputs(graph: fx.Graph) -> list[fx.Node]:
    nodes = (node for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))
    return [node.args[0] for node in nodes if node.target._schema.is_mutable]


def side_effect(aten: fx.Graph) -> str | None:
    """Why running the graph again would not be the same."""
    if written_inputs(aten):
        return "writes into an input or a buffer"
    if any(map(is_random, aten.nodes)):
        return "draws random numbers"
    if any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in aten.nodes):
        return "has a subgraph or an operator with effects"
    return None


def _source(node: fx.Node) -> fx.Node:
    return node.args[0] if node.target is operator.getitem else node


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is torch.ops.aten._unsafe_view.default


def _has_fixed_shape(node: fx.Node) -> bool:
    example = example_of(node)
    return isinstance(example, torch.Tensor) and all(type(one) is int for one in example.shape)


class _Stages:
    def __init__(self, graph: fx.Graph, weights: Collection[fx.Node]) -> None:
        self.reasons: dict[fx.Node, str] = {}
        self.of: dict[fx.Node, int] = {}
        # Those that follow from weights and lengths alone. Each segment makes its own, to fold them.
        self.constant = set(weights)
        ready: dict[fx.Node, int] = {}
        latest = 1  # PyTorch's nodes keep their order, since they may have effects
        for node in graph.nodes:
            stage = max(map(ready.__getitem__, node.all_input_nodes), default=0)
            source = _source(node)
            if node.op != "call_function":
                pass
            elif source is not node:
                self.of |= {node: stage} if source in self.of else {}
            elif reason := refusal(node):
                self.reasons[node] = reason
                if node.target._schema.is_mutable if hasattr(node.target, "_schema") else False:
                    stage = max(ready.values())  # after all that read what it overwrites
                self.of[node] = latest = stage = max(latest, stage | 1)
            elif not (_is_view(node) or is_length(node)):
                self.of[node] = stage = stage + stage % 2
            ready[node] = stage
            if isinstance(example_of(node), torch.SymInt) and node.op == "placeholder":
                self.constant.add(node)
            elif node.op == "call_function" and source not in self.reasons:
                self.constant |= {node} if self.constant.issuperset(node.all_input_nodes) else set()

    def is_remade(self, node: fx.Node) -> bool:
        """Whether a segment that reads it computes it too."""
        return node.op not in _GIVEN and (node not in self.of or node in self.constant)


def _reach(
    nodes: Iterable[fx.Node], is_inside: Callable[[fx.Node], bool]
) -> tuple[set[fx.Node], set[fx.Node]]:
    """The nodes with all that they need inside, and what those read from outside."""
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
        if node.target is not _COPY and any(map(torch.is_tensor, tree_leaves(example_of(node))))
    ]


def partitioned(module: fx.GraphModule, static: Collection[int], precision: str) -> Callable[..., Any]:
    """`static` are the places of the parameters and buffers among the inputs."""
    graph = module.graph
    inputs, position = graph.find_nodes(op="placeholder"), {node: at for at, node in enumerate(graph.nodes)}
    candidates = [*(inputs[at] for at in static), *graph.find_nodes(op="get_attr")]
    weights = set(filter(_has_fixed_shape, candidates)) - set(written_inputs(graph))
    stages = _Stages(graph, weights)
    by_stage: dict[int, list[fx.Node]] = defaultdict(list)
    for node, stage in stages.of.items():
        by_stage[stage].append(node)

    def ordered(nodes: Iterable[fx.Node]) -> list[fx.Node]:
        return sorted(nodes, key=position.__getitem__)

    # From the last stage back, so that each knows what the later ones read.
    in_pytorch = [graph.output_node(), *(node for node, stage in stages.of.items() if stage % 2)]
    needed = _reach(in_pytorch, lambda node: node not in stages.of)[1]
    segments = {}
    for stage in sorted((stage for stage in by_stage if not stage % 2), reverse=True):
        if outputs := [node for node in by_stage[stage] if node in needed]:
            own = set(by_stage[stage])
            inside, outside = _reach(outputs, lambda node, own=own: node in own or stages.is_remade(node))  # type: ignore[misc]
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
