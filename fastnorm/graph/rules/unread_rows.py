"""Spares the rows that nothing reads, such as all but one token in a classifier's last layer."""

import math
from collections import defaultdict
from collections.abc import Iterator

from fastnorm.arrays.lengths import nominal
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Declined, Match, require, required, rule
from fastnorm.graph.rules.selections import LAYERS, Selection, indices_of, of_inputs, range_of
from fastnorm.operators.base import Traced
from fastnorm.operators.options import LinearOptions
from fastnorm.operators.products import LINEAR, MATMUL
from fastnorm.operators.shapes import GATHER, RESHAPE, SLICE, TRANSPOSE

# A larger share of the rows does not repay the copies that reading them with gaps may take.
_LARGEST_SHARE = 0.75
_VIEWS = RESHAPE, TRANSPOSE, SLICE
# A projection's parts lie behind a few views at most.
_MOST_VIEWS = 8
# Each node has the rows that are read of its results, and what those need of its inputs.
Narrowed = dict[Node, tuple[Selection, dict[int, Selection]]]


def _indices(node: Node) -> list[int | slice]:
    """Return the indices of a slice, or of a gather of one row that is known before the run."""
    if node.operator is SLICE:
        return indices_of(node)
    index, *others = node.parameters
    known = required(index.elements, "the index depends on data")
    require(not others and known.size == 1, "there are several indices")
    row, length = known.item(), node.source.shape[0]
    require((-length if node.options.wraps else 0) <= row < length, "the index is out of range")
    return [row]


def _cuts(node: Node) -> Iterator[tuple[int, Selection]]:
    """Yield each axis of which the node takes a small range, with that range."""
    shape = node.source.shape
    for axis, (index, length) in enumerate(zip(_indices(node), shape)):
        start, number, step = range_of(index, length)
        if (step == 1 or number == 1) and 0 < nominal(number) <= _LARGEST_SHARE * nominal(length):
            yield axis, Selection(1, length, 1, start, number).along(axis, shape)


def _narrowed(reader: Node, rows: Selection) -> Narrowed:
    """Find the nodes of whose results only some rows reach the reader, and nothing reaches others.

    Each comes before those that it reads.
    """
    found: Narrowed = {}
    requests: dict[Node, list[Selection]] = defaultdict(list)
    waiting = [(reader.source, rows)]
    while waiting:
        value, rows = waiting.pop()
        if node := value.node:
            requests[node].append(rows)
            uses = sum(len(places) for result in node.results for places in result.users.values())
            is_agreed = len(requests[node]) == uses and all(other == rows for other in requests[node])
            if is_agreed and (needed := of_inputs(node, rows)) is not None:
                found[node] = rows, needed
                waiting += [(node.inputs[place], part) for place, part in needed.items()]
    return found


def _viewed(match: Match, view: Node, source: Traced, rows: Selection) -> Traced:
    """Return these rows of a view, given the same rows of its input."""
    if view.operator is not RESHAPE:
        source = match.apply(view.operator, [source], view.options)
    return source.reshape(rows.shape_from(view.results[0].shape))


def _recomputed(match: Match, nodes: Narrowed) -> dict[Value, Traced]:
    """Add the nodes again, on their rows alone. A view of an array that stays whole stays as it is."""
    made: dict[Value, Traced] = {}
    reader = match.graph.rewriting
    for node, (rows, needed) in reversed(nodes.items()):
        match.graph.rewriting = node  # so that the new node keeps this one's place and origin
        if node.operator not in _VIEWS:
            inputs = [match.traced(value) for value in node.inputs]
            for place, part in needed.items():
                value = node.inputs[place]
                inputs[place] = made[value] if value in made else part.taken_from(match.traced(value))
            made.update(zip(node.results, match.apply_all(node.operator, inputs, node.options)))
        elif node.source in made:
            made[node.results[0]] = _viewed(match, node, made[node.source], rows)
    match.graph.rewriting = reader
    return made


def _is_sole_reader(node: Node) -> bool:
    return node.source.node is not None and len(node.source.users) == 1


@rule(op((SLICE, GATHER)).named("reader"), when=_is_sole_reader)
def skip_unread_rows(match: Match) -> Traced:
    """A slice moves up through all that works row by row, which includes the queries' side of attention.

    Before: linear(norm(x + softmax(q @ k) @ v))[:, :1]
    After: linear(norm(x[:, :1] + softmax(q[:, :1] @ k) @ v))
    """
    reader = match.node("reader")
    for axis, rows in _cuts(reader):
        nodes = _narrowed(reader, rows)
        if any(node.operator in LAYERS or node.operator.family is MATMUL for node in nodes):
            key = _indices(reader)
            key[axis] = slice(None)
            return _recomputed(match, nodes)[reader.source][tuple(key)]
    raise Declined("no product has rows that only this node would read")


def _layer_behind(reader: Node) -> Node[LinearOptions]:
    """Return the linear layer of whose result the reader takes some rows, through views."""
    for _, rows in _cuts(reader):
        node = reader.source.node
        for _ in range(_MOST_VIEWS):
            needed = of_inputs(node, rows) if node else None
            if not node or not needed or node.operator not in (LINEAR, *_VIEWS):
                break
            if node.operator is LINEAR:
                return node
            if node.operator is SLICE and len(node.results[0].users) > 1:
                break
            node, rows = node.source.node, needed[0]
    raise Declined("it does not take rows of a linear layer")


def _paths_to_slices(value: Value, path: tuple[Node, ...] = ()) -> Iterator[tuple[Node, ...]]:
    require(len(path) < _MOST_VIEWS, "there are too many views")
    for user in value.users:
        require(user.operator in _VIEWS, "the whole result is read")
        if user.operator is SLICE:
            yield *path, user
        else:
            yield from _paths_to_slices(user.results[0], (*path, user))


def _columns(path: tuple[Node, ...]) -> list[Selection]:
    """Return what the slice at the end of the path takes of each value before it, from the layer's on."""
    *views, cut = path
    taken = [columns for _, columns in _cuts(cut)]
    require(len(taken) == 1, "a part is not cut along one axis")
    for view in reversed(views):
        taken.insert(0, required(of_inputs(view, taken[0]), "a reshape splits a part")[0])
    return taken


@rule(op(SLICE).named("reader"), when=_is_sole_reader)
def split_fused_projection(match: Match) -> Traced:
    """Only some queries are read, but all keys and values. Those two are merged again later.

    Before: q, k, v = split(linear(x, w), 3, -1), where only q[:, :1] is read
    After: q, k, v = (linear(x, part) for part in split(w, 3))
    """
    reader = match.node("reader")
    layer = _layer_behind(reader)
    (x, weight, bias, residual), (result,) = layer.inputs, layer.results
    require(layer.has_constant_weights and not residual, "it has a residual, or weights that change")
    require(len(weight.users) == 1, "other layers share the packed weights")
    match.require_room(weight)
    parts = {path: _columns(path) for path in _paths_to_slices(result)}
    selected = sum(nominal(math.prod(taken[0].shape_from(result.shape))) for taken in parts.values())
    require(len(parts) > 1 and selected <= nominal(result.like.size), "the parts overlap")
    for (*views, cut), taken in parts.items():
        axis, columns = required(taken[0].within(result.shape), "a part is not one of the result")
        require(axis == result.like.ndim - 1, "a part is not of columns")
        weights = [
            value and columns.along(0, value.shape).taken_from(match.traced(value))
            for value in (weight, bias)
        ]
        part = match.apply(LINEAR, [x, *weights, None], layer.options)
        for view, of_view in zip(views, taken[1:]):
            part = _viewed(match, view, part, of_view)
        key = indices_of(cut)
        key[next(_cuts(cut))[0]] = slice(None)
        match.replacements[cut.results[0]] = part[tuple(key)]
    require(match.root not in match.replacements, "the reader is itself one of the parts")
    return match.apply(SLICE, reader.inputs, reader.options)
