"""Merges linear layers that read the same input."""

from collections.abc import Sequence
from operator import attrgetter

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.memory import order_of
from fastnorm.executor.queue import NOW
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Capture, op
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.graph.rules.folding import has_exact_sums
from fastnorm.graph.rules.layers import is_affine
from fastnorm.launch.elementwise.copies import copy
from fastnorm.operators.base import Traced
from fastnorm.operators.products import LINEAR


def _is_plain_linear(node: Node, x: Value) -> bool:
    """A layer that only arithmetic reads is left alone, since that is cheaper as its epilogue."""
    return (
        node.operator is LINEAR
        and node.source is x
        and is_affine(node)
        and node.has_constant_weights
        and not all(user.operator.term for user in node.results[0].users)
    )


def _stacked(weights: Sequence[np.ndarray]) -> np.ndarray:
    """NumPy has no common type for float16 and bfloat16, and widens either slowly."""
    dtypes = {weight.dtype for weight in weights}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.result_type(*(COMPUTE_TYPES[dtype] for dtype in dtypes))
    *starts, outputs = np.cumsum([len(weight) for weight in weights]).tolist()
    whole = NOW.empty((outputs, weights[0].shape[1]), dtype, order_of(weights[0]))
    for rows, weight in zip(np.split(whole, starts), weights):
        copy(NOW, rows, weight)
    return whole


@rule(op(LINEAR, Capture("x")).named("layer"))
def merge_sibling_linears(match: Match) -> Traced:
    """Layers with one input, such as those of the queries, keys and values, become one.

    Before: linear(x, u), linear(x, v)
    After: split(linear(x, concatenate([u, v])))
    """
    x, graph, first = match["x"], match.graph, match.node("layer")
    require(len(x.users) > 1 and _is_plain_linear(first, x), "the layer is alone or not plain")
    require(match.is_first_try((LINEAR, x)), "an earlier layer has decided for all of them")
    layers = sorted((user for user in x.users if _is_plain_linear(user, x)), key=attrgetter("position"))
    require(len(layers) > 1 and layers[0] is first, "the layer is not the first of several plain ones")
    weights, biases = zip(*(layer.weights for layer in layers))
    # How a product is summed depends on all its weights, and a table of integers must stay exact.
    require(not any(has_exact_sums(weight.data) for weight in weights), "a layer's sums may be exact")
    match.require_room(*weights)
    parts = [
        bias.data if bias else np.zeros(weight.shape[0], x.dtype) for bias, weight in zip(biases, weights)
    ]
    merged_bias = np.concatenate(parts)
    match.require_copy("concatenation", [weight.data for weight in weights], merged_bias.tobytes())
    if graph.shelf:
        graph.shelf.drop_replaced_parts()  # or a model would hold all its merged weights twice
    merged = graph.made(_stacked([weight.data for weight in weights]))
    bias = graph.made(merged_bias) if any(biases) else None
    whole = match.apply(LINEAR, (x, merged, bias, None), first.options)
    starts = np.cumsum([weight.shape[0] for weight in weights[:-1]]).tolist()
    if graph.shelf:
        for weight, rows in zip(weights, np.split(merged.constant, starts)):
            graph.shelf.note_part(weight.data, rows)
    results = np.split(whole, starts, -1)
    match.replacements.update(zip((layer.results[0] for layer in layers[1:]), results[1:]))
    return results[0]
