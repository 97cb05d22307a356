"""Fuses attention with the steps that extend its caches, so that a long cache is read once."""

from typing import NamedTuple

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, is_half
from fastnorm.arrays.region import NeedsCopy
from fastnorm.graph.ir import Graph, Node, Value
from fastnorm.graph.passes.patterns import op
from fastnorm.graph.passes.rewrite import Declined, Match, require, required, rule
from fastnorm.launch.elementwise.machine import MOST_OPERANDS
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.caches import CACHED_ATTENTION, EXTEND
from fastnorm.operators.chains import CHAIN
from fastnorm.operators.fused_attention import ATTENTION, AttentionOptions
from fastnorm.operators.shapes import CONCATENATE


class _Extension(NamedTuple):
    present: Value
    past: Value | None
    added: Value
    starts: Value | None
    filled: Value | None  # how many of each sequence's rows are read, if the others count as zeros


def _casts_halves(node: Node) -> bool:
    """Whether it only widens a half type to float32, or only rounds to one. The kernels can do both."""
    if node.operator is not CHAIN or [term.name for term in node.options.terms] != ["astype"]:
        return False
    narrow, wide = sorted((node.source.dtype, node.results[0].dtype), key=lambda dtype: dtype.itemsize)
    return is_half(narrow) and wide == FLOAT32


def _is_widening(node: Node) -> bool:
    return node.results[0].dtype == FLOAT32 and _casts_halves(node)


def _viewed(factor: Value, is_transposed: bool) -> Value:
    """Return the cache whose first rows a factor of attention is, for all the heads of a group."""
    views: list[Node] = []
    while (node := factor.node) and (node.operator.is_view or _is_widening(node)):
        require(len(factor.users) == 1, "a view of the cache has other readers")
        views += [node] * node.operator.is_view
        factor = node.source
    require(factor.like.ndim == 4, "the cache does not have four axes")
    whole = found = factor.laid_out()
    try:
        for node in reversed(views):
            found = node.operator.run(node.options, found)
    except NeedsCopy:
        raise Declined("the factor is a copy of the cache") from None
    found = found.swapaxes(-1, -2) if is_transposed else found
    found = found[:, :, 0] if found.ndim == 5 and found.shape[2] == 1 else found
    require(found.ndim == 4 and found.offset == 0, "the factor does not start where the cache does")
    require(
        all(found.shape[axis] == whole.shape[axis] for axis in (0, 1, 3))
        and all(a == b or length == 1 for a, b, length in zip(found.strides, whole.strides, whole.shape)),
        "the factor is not the cache's first rows",
    )
    return factor


def _only_returns(match: Match, user: Node) -> bool:
    """A model of half floats rounds its caches as it returns them."""
    readers = list(user.results[0].users) if _casts_halves(user) else [user]
    return readers == [match.graph.end]


def _as_stored(match: Match, extension: _Extension) -> _Extension:
    """Leave out the casts between half floats and the past or the present."""
    present, past = extension.present, extension.past
    returns = [user for user in present.users if _only_returns(match, user)]
    require(len(returns) <= 1, "the cache is returned in several dtypes")
    if returns and returns[0] is not match.graph.end:
        require(is_half(returns[0].results[0].dtype), "the cache is returned wider than it is")
        present = returns[0].results[0]
    if past and past.node and _is_widening(past.node):
        past = past.node.source
    return extension._replace(present=present, past=past)


def _extension(match: Match, factor: Value, is_transposed: bool) -> _Extension:
    present, filled = _viewed(factor, is_transposed), None
    if not is_transposed and (node := present.made_by(EXTEND)) and not node.optional("added"):
        require(len(present.users) == 1, "the cleared values have other readers")
        present, filled = node.input("past"), node.input("starts")
    # Another reader might come before the attention.
    require(sum(not _only_returns(match, user) for user in present.users) == 1, "the cache has other readers")
    if node := present.made_by(EXTEND):
        added = required(node.optional("added"), "the cache gains no rows")
        return _Extension(present, node.optional("past"), added, node.optional("starts"), filled)
    join = required(present.made_by(CONCATENATE), "the factor is not a cache")
    require(len(join.inputs) == 2 and join.options.axis == 2, "not two parts are joined along the tokens")
    past, added = join.inputs
    require(past.dtype == added.dtype == present.dtype, "the parts have other dtypes")
    return _Extension(present, past, added, None, filled)


@rule(op(ATTENTION).named("attention"))
def fuse_caches(match: Match) -> Traced:
    """A token's time goes into moving the caches, so the kernel attends to each row as it copies it.

    Before: attention(q, concatenate([past_k, k], 2).mT, concatenate([past_v, v], 2))
    After: attention(q, past_k, k, past_v, v), which also gives the two concatenations
    """
    node = match.node("attention", AttentionOptions)
    queries, *factors = node.inputs[:3]
    require(queries.like.ndim in (4, 5), "the queries are not by head")
    require(all(factor.like.ndim == queries.like.ndim for factor in factors), "a factor has another rank")
    require(len(node.inputs[3:]) < MOST_OPERANDS, "the scores have too many operands")
    keys, values = _extension(match, factors[0], True), _extension(match, factors[1], False)
    require(keys.present is not values.present and keys.starts is values.starts, "the caches are not a pair")
    require(keys.present.shape[:3] == values.present.shape[:3], "the caches have other lengths")
    require(queries.shape[:2] == keys.present.shape[:2], "the queries or the caches are broadcast")
    require(
        all(COMPUTE_TYPES.get(cache.added.dtype) == match.root.dtype for cache in (keys, values)),
        "the caches have another dtype",
    )
    keys, values = _as_stored(match, keys), _as_stored(match, values)
    new_keys, new_values = (
        match.value_of(match.traced(cache.added).astype(match.root.dtype, copy=False))
        for cache in (keys, values)
    )
    inputs = [queries, keys.past, new_keys, values.past, new_values, keys.starts, values.filled]
    likes = [value.like for value in (match.root, keys.present, values.present)]
    mixed, *presents = match.graph.append(CACHED_ATTENTION, [*inputs, *node.inputs[3:]], node.options, likes)
    match.replacements.update(zip((keys.present, values.present), map(match.traced, presents)))
    return match.traced(mixed)


RULES = [fuse_caches]
# For each result that is a present, the input that is its past.
_PASTS: dict[Operator, list[str | None]] = {
    EXTEND: ["past"],
    CACHED_ATTENTION: [None, "past_keys", "past_values"],
}


def presents_of(graph: Graph) -> dict[int, int]:
    """Return the places of the outputs that are presents, each with that of an input, or with -1.

    The input is its past, if nothing else reads that. The two may then be one array, which gains rows.
    """
    places, presents = {value: place for place, value in enumerate(graph.inputs)}, {}
    for place, present in enumerate(graph.outputs):
        node = present.node
        if node and node.operator in _PASTS and (name := _PASTS[node.operator][node.results.index(present)]):
            past = node.optional(name)
            is_read_once = past is not None and past.has_one_use
            presents[place] = places.get(past, -1) if past and is_read_once else -1
    return presents
