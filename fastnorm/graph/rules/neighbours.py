"""What products take in from the steps before and beside them."""

import math
from typing import Any

import numpy as np

from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Capture, op, scalar
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.folding import has_exact_sums
from fastnorm.operators.options import TransposeOptions
from fastnorm.operators.products import KERNEL_MATMUL, LINEAR, MATMUL
from fastnorm.operators.shapes import BROADCAST, RESHAPE, TRANSPOSE


def _by_group(match: Match) -> Any:
    """Heads that share their keys or values are multiplied with those as they lie, not with copies."""
    left, shared, repeated = match["left"], match["shared"], match["repeated"]
    if shared.like.ndim != 5 or repeated.like.ndim != 5 or left.like.ndim != 4:
        return None
    batch, groups, copies, *matrix = repeated.shape
    # PyTorch's exporter makes the heads one batch to transpose them.
    heads = (batch * groups * copies,) if "unflattened" in match else (batch, groups * copies)
    if shared.shape != (batch, groups, 1, *matrix) or match["heads"].shape != (*heads, *matrix):
        return None
    if "unflattened" in match and match["unflattened"].shape != (batch, groups * copies, *matrix[::-1]):
        return None
    right = match.traced(shared)
    if "swapped" in match:
        if match.node("swapped", TransposeOptions).options.axes != (
            *range(len(heads)),
            len(heads) + 1,
            len(heads),
        ):
            return None
        right = right.mT
    if left.shape[:2] != (batch, groups * copies):
        return None
    by_group = match.traced(left).reshape(batch, groups, copies, *left.shape[2:])
    return match.apply(KERNEL_MATMUL, (by_group, right), None)


def _scale_on_the_left(match: Match) -> Any:
    """Attention's keys may be a long cache, and its queries few. A scale up to 1 overflows nothing."""
    scales: list[Any] = [scalar(match[name]) for name in ("scale", "left scale") if name in match]
    factors = match["left"], match["right"]
    if not all(one is not None and 1e-4 < abs(one) <= 1 for one in scales):
        return None
    if any(
        one.data is not None or one.dtype != match.root.dtype or one.dtype.itemsize < 4 for one in factors
    ):
        return None
    if min(one.like.ndim for one in factors) < 2:
        return None
    return match.traced(factors[0]) * math.prod(scales) @ match.traced(factors[1])


def _is_plain_linear(node: Node, x: Value) -> bool:
    """Arithmetic after it is better off as its epilogue."""
    return (
        node.operator is LINEAR
        and node.source is x
        and not (node.options.activation or node.optional("residual"))
        and node.has_constant_weights
        and not all(user.operator.term for user in node.results[0].users)
    )


def _side_by_side(match: Match) -> Any:
    """Layers with one input, such as those of the queries, keys and values, become one."""
    x, graph = match["x"], match.trace.graph
    layers = sorted((one for one in x.users if _is_plain_linear(one, x)), key=lambda one: one.position)
    if len(layers) < 2 or layers[0] is not match.root.node:
        return None
    weights, biases = zip(*(layer.weights for layer in layers))
    # How a product is summed depends on all its weights, and a table of integers must stay exact.
    if any(has_exact_sums(weight.data) for weight in weights):
        return None
    if not match.has_room(*weights):
        return None
    weight = graph.made(np.concatenate([one.data for one in weights]))
    parts = [bias.data if bias else np.zeros(one.shape[0], one.dtype) for bias, one in zip(biases, weights)]
    bias = graph.made(np.concatenate(parts)) if any(biases) else None
    whole = match.apply(LINEAR, (x, weight, bias, None), layers[0].options)
    starts = np.cumsum([one.shape[0] for one in weights[:-1]]).tolist()
    if graph.shelf and weight.data is not None:
        for part, piece in zip(weights, np.split(weight.data, starts)):
            graph.shelf.note_part(part.data, piece)
    results: list[Any] = np.split(whole, starts, -1)
    match.replacements.update(zip((one.results[0] for one in layers[1:]), results[1:]))
    return results[0]


_heads = op(RESHAPE, op(BROADCAST, Capture("shared")).named("repeated")).named("heads")
_swapped = op(TRANSPOSE, _heads).named("swapped")

RULES = [
    Rule(
        op(MATMUL, Capture("left"), _heads | _swapped | op(RESHAPE, _swapped).named("unflattened")),
        _by_group,
    ),
]
_left = Capture("left")
SCALE_RULES = [
    Rule(
        op(MATMUL, _left * Capture("left scale") | _left, Capture("right") * Capture("scale")),
        _scale_on_the_left,
    )
]
MERGING_RULES = [Rule(op(LINEAR, Capture("x")), _side_by_side)]
