"""What convolutions and products with constant weights take in from the steps after them."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.graph.ir import Node
from fastnorm.graph.passes.patterns import Capture, op
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within
from fastnorm.graph.rules.norms import as_arithmetic
from fastnorm.graph.trace import Tracer
from fastnorm.operators.base import Operator
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.norms import BATCH_NORM, CHANNEL_NORM
from fastnorm.operators.options import ConvOptions, LinearOptions, NormOptions
from fastnorm.operators.products import KERNEL_MATMUL, LINEAR, MATMUL

# Those that take a residual and an activation.
PRODUCTS: tuple[Operator, ...] = LINEAR, *CONVOLUTIONS.values()
_product, _other = op((*PRODUCTS, *TRANSPOSED.values())).named("product"), Capture("other")
_MANY_TERMS = 256


def _linear(match: Match) -> Any:
    x, weight = match["x"], match["weight"]
    # An einsum gives its weights a batch of one.
    if (
        weight.data is None
        or weight.data.ndim < 2
        or not 0 < weight.data.size == math.prod(weight.shape[-2:])
    ):
        return None
    if not (is_float(x.dtype) and x.dtype == weight.dtype == match.root.dtype):
        return None
    return match.apply(
        LINEAR, (x, match.traced(weight).reshape(weight.shape[-2:]).T, None, None), LinearOptions()
    )


def _by_kernel(match: Match) -> Any:
    node = match.node("matmul")
    return None if node.operator is KERNEL_MATMUL else match.apply(KERNEL_MATMUL, node.inputs, None)


def _product_node(match: Match) -> Node[ConvOptions | LinearOptions]:
    return match.node("product")


def _output_axis(node: Node[ConvOptions | LinearOptions]) -> int:
    return (
        node.results[0].like.ndim - 1 if isinstance(node.options, LinearOptions) or node.options.nhwc else 1
    )


def _is_open(match: Match) -> bool:
    """Whether the product's last step is still to add its bias, and nothing else reads the result."""
    node, result = _product_node(match), match["product"]
    return (
        not (node.options.activation or node.optional("residual"))
        and len(result.users) == 1
        and result.dtype == match.root.dtype
    )


def _may_fold(match: Match, activation: str | None) -> bool:
    """Whether the product has constant weights that could be scaled, and could take this activation."""
    node = _product_node(match)
    if node.operator in TRANSPOSED.values() and (
        activation or match.node("product", ConvOptions).options.geometry.groups > 1
    ):
        return False
    return node.has_constant_weights and _is_open(match) and match.has_room(node.input("weight"))


def _bias_of(match: Match) -> np.ndarray:
    node = _product_node(match)
    bias = node.optional("bias")
    return (
        np.asarray(bias.data).astype(float) if bias else np.zeros(match["product"].shape[_output_axis(node)])
    )


def _folded(
    match: Match, gain: ArrayLike, biases: np.ndarray, norm: NormOptions | None = None
) -> Tracer | None:
    """The product with its weights times `gain` and with these biases, both in float64 for each output.

    It takes on the activation of a `norm` that it replaces.
    """
    node, compute = _product_node(match), COMPUTE_TYPES[match.root.dtype]
    x, weight, _, *rest = node.inputs
    axis = int(node.operator in TRANSPOSED.values())  # of the weight's output channels
    if not folding.largest(biases) <= np.finfo(compute).max or folding.is_extreme(gain):
        return None
    if np.any(np.not_equal(gain, 1)):
        if folding.has_exact_sums(weight.data.swapaxes(0, axis)):
            return None
        negligible = folding.negligible_weights(biases, weight.like.size // len(biases), compute)
        gains, negligible = (
            np.reshape(one, (-1, *[1] * (weight.like.ndim - 1 - axis))) for one in (gain, negligible)
        )
        if (scaled := folding.scaled_within_range(weight.data, gains, compute, negligible)) is None:
            return None
        weight = match.trace.graph.made(scaled)
    inputs = x, weight, biases.astype(compute), *rest
    options = node.options
    if norm and norm.activation:
        options = options._replace(activation=norm.activation, negative_slope=norm.negative_slope)
    return match.apply(node.operator, inputs, options)


@np.errstate(all="ignore")
def _after_norm(match: Match) -> Tracer | None:
    norm = match.node("norm", NormOptions)
    same_axis = norm.options.channel_axis % match.root.like.ndim == _output_axis(_product_node(match))
    if not (same_axis and _may_fold(match, norm.options.activation)):
        return None
    if any(one and one.data is None for one in norm.parameters):
        return None
    mean, spread, weight, bias = (
        one.data.astype(float) if one else unset for one, unset in zip(norm.parameters, (0, 1, 1, 0))
    )
    divisor = np.sqrt(spread + norm.options.eps) if norm.operator is BATCH_NORM else spread
    offset = (_bias_of(match) - mean) / divisor
    made = (
        None
        if folding.is_large(offset)
        else _folded(match, weight / divisor, offset * weight + bias, norm.options)
    )
    return as_arithmetic(match, norm) if made is None and norm.operator is BATCH_NORM else made


@np.errstate(all="ignore")
def _after_arithmetic(match: Match) -> Tracer | None:
    other, axes, shape = match["other"], [_output_axis(_product_node(match))], match["product"].shape
    if other.data is None or not varies_within(other.shape, axes, shape) or not _may_fold(match, None):
        return None
    node, term = _product_node(match), match.node("arithmetic").operator.term
    values, bias = as_parameter(other.data, axes, shape).astype(float), _bias_of(match)
    if term in ("add", "subtract"):
        if folding.is_lost_in(values, bias):
            return None
        gain, biases = np.ones(()), bias + values if term == "add" else bias - values
    else:
        # A model would keep the weights beside their scaled copy, to spare a long sum's epilogue one term.
        is_deep = node.operator is LINEAR and node.source.shape[-1] >= _MANY_TERMS
        if is_deep and match.trace.graph.shelf and other.data.size > 1:
            return None
        gain = values if term == "multiply" else 1 / values
        biases = bias * gain
    return None if folding.is_large(bias) or folding.is_large(biases) else _folded(match, gain, biases)


def _with_residual(match: Match) -> Any:
    node, result, other = _product_node(match), match["product"], match["other"]
    if not _is_open(match) or other is result or (other.shape, other.dtype) != (result.shape, result.dtype):
        return None
    return match.apply(node.operator, node.inputs_with(residual=other), node.options)


RULES = [
    Rule(op(MATMUL, Capture("x"), Capture("weight")), _linear),
    Rule(op(MATMUL).named("matmul"), _by_kernel),
    Rule(op((BATCH_NORM, CHANNEL_NORM), _product).named("norm"), _after_norm, shares=True),
    Rule(
        op((np.add, np.subtract, np.multiply, np.divide), _product, _other).named("arithmetic"),
        _after_arithmetic,
    ),
    Rule(op(PRODUCTS).named("product") + _other, _with_residual),
]
