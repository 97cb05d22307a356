"""Puts the bodies of a model's local functions in place of their calls, and gives every value its own name.

onnx.inliner drops default attributes and opsets, checks no call, and expands without limit.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import onnx
from onnx import AttributeProto

from fastnorm.graph.translating import require

# Functions may add this many nodes to a model. A large node counts once more for each so many bytes.
_MOST_NODES, _BYTES_A_NODE = 200_000, 256
_DEEPEST = 100
_LONGEST_NAME = 200
_TOO_MANY = f"local functions that expand to more than {_MOST_NODES} nodes are not supported"
GRAPH, TENSOR = AttributeProto.GRAPH, AttributeProto.TENSOR
_FunctionKey = tuple[str, str, str]


class InlinedNode(NamedTuple):
    """A node whose values have their final names, and whose attributes are not decoded yet."""

    operator: str  # with its domain, unless that is the standard one
    name: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, AttributeProto]  # the file's own, shared by all calls; their names may differ
    subgraphs: dict[str, InlinedGraph]
    opset: int | None


class InlinedGraph(NamedTuple):
    graph: onnx.GraphProto
    renamed: Callable[[str], str]  # from the graph's names of values to those in `nodes`
    nodes: list[InlinedNode]


class _Namespace(NamedTuple):
    """The main graph, one call of a function, or a graph that is an attribute."""

    opset: int | None
    renamed: Callable[[str], str]
    call: str
    # A graph that is given as an attribute reads the values of the scope where it is written.
    attributes: dict[str, tuple[AttributeProto, _Namespace]]


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int | None:
    """Of several imports, the highest version holds."""
    return max((entry.version for entry in imports if not _domain(entry.domain)), default=None)


def _key(node: onnx.NodeProto) -> _FunctionKey:
    return _domain(node.domain), node.op_type, node.overload


def _nested(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute[:]:
            if attribute.HasField("g"):
                yield from _nested(attribute.g.node[:])


def _name(node: onnx.NodeProto) -> str:
    return node.name or ", ".join(filter(None, node.output[:]))


def _type_name(attribute: AttributeProto) -> str:
    return AttributeProto.AttributeType.Name(attribute.type)


def _attributes(node: onnx.NodeProto, scope: _Namespace) -> dict[str, tuple[AttributeProto, _Namespace]]:
    """An attribute is left out if it refers to one that the call does not have."""
    # A slice of a repeated field is several times as quick as a loop over it.
    attributes, found = node.attribute[:], {}
    for attribute in attributes:
        if not attribute.ref_attr_name:
            found[attribute.name] = attribute, scope
    if len(found) == len(attributes):
        return found
    what = f"{node.op_type} node {scope.call + _name(node)!r}"
    require(
        len({attribute.name for attribute in attributes}) == len(attributes), f"{what} repeats an attribute"
    )
    for reference in (reference for reference in attributes if reference.ref_attr_name):
        require(scope.call, f"{what} refers to the attribute {reference.ref_attr_name!r} outside a function")
        if given := scope.attributes.get(reference.ref_attr_name):
            require(
                reference.type in (given[0].type, AttributeProto.UNDEFINED),
                f"{what}: {reference.ref_attr_name} must be {_type_name(reference)}, "
                f"not {_type_name(given[0])}",
            )
            found[reference.name] = given
    return found


class _Inliner:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._functions = {
            (_domain(function.domain), function.name, function.overload): function
            for function in model.functions
        }
        require(len(self._functions) == len(model.functions), "a local function is defined twice")
        self._opset, self._added = standard_opset(model.opset_import), 0
        self._sizes: dict[_FunctionKey, int | None] = {}
        self._graph, self._numbers = model.graph, itertools.count()
        nodes = _nested(model.graph.node) if model.functions else ()
        # Counting first refuses most files at once. The count while expanding is the complete one.
        require(sum(self._size(node, 0) - 1 for node in nodes) <= _MOST_NODES, _TOO_MANY)

    @cached_property
    def _taken(self) -> set[str]:
        graph = self._graph
        names = {name for node in _nested(graph.node[:]) for name in node.input[:] + node.output[:]}
        return names | {value.name for value in (*graph.input, *graph.output, *graph.initializer)}

    def _new_name(self, name: str) -> str:
        while (new := f"{name[:_LONGEST_NAME]}#{next(self._numbers)}") in self._taken:
            pass
        return new

    def _renamer(self, names: dict[str, str]) -> Callable[[str], str]:
        """Return a function that gives each value that is not among `names` a name that no other has."""

        def renamed(name: str) -> str:
            if name not in names:
                names[name] = self._new_name(name)
            return names[name]

        return renamed

    def _inner_renamer(self, graph: onnx.GraphProto, outer: Callable[[str], str]) -> Callable[[str], str]:
        """A graph's inputs, weights and results hide the values of those names in the graphs around it."""
        own = [value.name for value in graph.input[:] + graph.initializer[:]]
        own += [name for node in graph.node[:] for name in node.output[:]]
        names = {name: self._new_name(name) for name in own if name}
        return lambda name: names.get(name) or outer(name)

    def _size(self, node: onnx.NodeProto, depth: int) -> int:
        if (key := _key(node)) not in self._functions:
            return 1
        require(depth < _DEEPEST, f"local functions nested more than {_DEEPEST} deep are not supported")
        if key not in self._sizes:
            self._sizes[key] = None
            self._sizes[key] = 1 + sum(
                self._size(inner, depth + 1) for inner in _nested(self._functions[key].node)
            )
        if (size := self._sizes[key]) is None:
            raise ValueError(f"{node.op_type} node {_name(node)!r}: a local function may not call itself")
        return size

    def body(self, graph: onnx.GraphProto, scope: _Namespace, depth: int) -> InlinedGraph:
        self._count(scope, len(graph.input) + len(graph.initializer) + len(graph.output))
        return InlinedGraph(graph, scope.renamed, self._nodes(graph.node[:], scope, depth))

    def _count(self, scope: _Namespace, nodes: int) -> None:
        self._added += nodes if scope.call else 0
        require(self._added <= _MOST_NODES, _TOO_MANY)

    def _nodes(self, protos: Iterable[onnx.NodeProto], scope: _Namespace, depth: int) -> list[InlinedNode]:
        require(depth <= _DEEPEST, f"functions and branches nested over {_DEEPEST} deep are not supported")
        nodes = []
        for proto in protos:
            key, inputs, outputs = _key(proto), proto.input[:], proto.output[:]
            given, plain = _attributes(proto, scope), {}
            for name, (attribute, _) in given.items():
                if attribute.type != GRAPH:
                    plain[name] = attribute
            if scope.call:
                names = proto.name, *inputs, *outputs, *given
                size = sum(map(len, names)) + 8 * len(names)
                size += sum(attribute.ByteSize() for attribute in plain.values() if attribute.type != TENSOR)
                self._count(scope, 1 + size // _BYTES_A_NODE)
            if scope.renamed is not str:
                inputs, outputs = list(map(scope.renamed, inputs)), list(map(scope.renamed, outputs))
            operator = f"{key[0]}.{key[1]}" if key[0] else key[1]
            node = InlinedNode(operator, scope.call + _name(proto), inputs, outputs, plain, {}, scope.opset)
            if key in self._functions:
                nodes += self._call(node, self._functions[key], given, depth + 1)
                continue
            for name, (attribute, home) in given.items() if len(plain) < len(given) else ():
                if name not in plain:
                    renamed = self._inner_renamer(attribute.g, home.renamed)
                    inside = home._replace(renamed=renamed, call=home.call or scope.call)
                    node.subgraphs[name] = self.body(attribute.g, inside, depth + 1)
            nodes.append(node)
        return nodes

    def _call(
        self,
        call: InlinedNode,
        function: onnx.FunctionProto,
        given: dict[str, tuple[AttributeProto, _Namespace]],
        depth: int,
    ) -> list[InlinedNode]:
        what = f"{call.operator} node {call.name!r}: the function has"
        for kind, actual, formal in (
            ("in", call.inputs, function.input),
            ("out", call.outputs, function.output),
        ):
            require(len(actual) <= len(formal), f"{what} {len(formal)} {kind}puts, not {len(actual)}")
        defaults = {default.name: default for default in function.attribute_proto[:]}
        unknown = given.keys() - {*function.attribute[:], *defaults}
        require(not unknown, f"{what} no attribute {', '.join(sorted(unknown))}")
        names = dict(itertools.zip_longest(function.input[:], call.inputs, fillvalue="")) | {"": ""}
        outputs = [(formal, name) for formal, name in zip(function.output[:], call.outputs) if name]
        for formal_name, name in outputs:
            names.setdefault(formal_name, name)
        opset = standard_opset(function.opset_import[:]) or self._opset
        scope = _Namespace(opset, self._renamer(names), f"{call.name[-_LONGEST_NAME:]}/", dict(given))
        self._count(scope, (len(names) + len(function.attribute) + len(defaults)) // 16)
        for name, default in defaults.items():
            scope.attributes.setdefault(name, (default, scope))
        nodes = self._nodes(function.node[:], scope, depth)
        made = {*call.inputs, *(name for node in nodes for name in node.outputs)} - {""}
        for formal_name, name in outputs:
            require(names[formal_name] in made, f"{what} nothing that makes its output {formal_name!r}")
            # An output may also be an input, or another output.
            if names[formal_name] != name:
                nodes.append(InlinedNode("Identity", call.name, [names[formal_name]], [name], {}, {}, opset))
        return nodes


def inlined(model: onnx.ModelProto) -> InlinedGraph:
    return _Inliner(model).body(model.graph, _Namespace(standard_opset(model.opset_import), str, "", {}), 0)
