"""What convolutions and products with constant weights take in from the steps after them."""

import math
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float
from fastnorm.graph.ir import Node
from fastnorm.graph.patterns import Capture, op
from fastnorm.graph.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within
from fastnorm.graph.rules.norms import UNACTIVATED
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.norms import BATCH_NORM
from fastnorm.operators.products import KERNEL_MATMUL, LINEAR


def _names(operators: dict[int, Operator]) -> str:
    return " ".join(one.name for one in operators.values())


# Those that take a residual and an activation.
PRODUCTS = f"linear {_names(CONVOLUTIONS)}"
_product, _other = op(f"{PRODUCTS} {_names(TRANSPOSED)}").named("product"), Capture("other")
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
        LINEAR, (x, match.traced(weight).reshape(weight.shape[-2:]).T, None, None), UNACTIVATED
    )


def _by_kernel(match: Match) -> Any:
    node = match.node("matmul")
    return None if node.operator is KERNEL_MATMUL else match.apply(KERNEL_MATMUL, node.inputs, {})


def _output_axis(node: Node) -> int:
    return node.results[0].like.ndim - 1 if node.operator is LINEAR or node.options.get("nhwc") else 1


def _is_open(match: Match) -> bool:
    """Whether the product's last step is still to add its bias, and nothing else reads the result."""
    node, result = match.node("product"), match["product"]
    return (
        not (node.options.get("activation") or any(node.inputs[3:]))
        and len(result.users) == 1
        and result.dtype == match.root.dtype
    )


def _with_affine(match: Match, gain: Any, shift: Any, options: Options) -> Any:
    """``product * gain + shift``, given in float64 for each output channel."""
    node, compute = match.node("product"), COMPUTE_TYPES[match.root.dtype]
    x, weight, bias, *rest = node.inputs
    axis = int(node.operator in TRANSPOSED.values())  # of the weight's output channels
    if axis and (options.get("activation") or node.options["geometry"].groups > 1):
        return None
    graph = match.trace.graph
    if any(one and one.data is None for one in (weight, bias)):
        return None
    if not match.has_room(weight):
        return None
    with np.errstate(all="ignore"):
        biases = (bias.data.astype(float) if bias else np.zeros(weight.shape[axis])) * gain + shift
        biases = biases.astype(compute)
        if np.any(gain != 1):
            gains = np.reshape(gain, (-1, *[1] * (weight.like.ndim - 1 - axis)))
            weight = np.multiply(
                weight.data, gains, out=np.empty_like(weight.data, compute), casting="unsafe"
            )
            if not np.isfinite(weight).all():
                return None
            weight = graph.made(weight)
    if not np.isfinite(biases).all():
        return None
    return match.apply(node.operator, (x, weight, biases, *rest), node.options | ({} if axis else options))


def _after_norm(match: Match) -> Any:
    norm = match.node("norm")
    same_axis = norm.options["channel_axis"] % match.root.like.ndim == _output_axis(match.node("product"))
    if not (_is_open(match) and same_axis) or any(one and one.data is None for one in norm.inputs[1:]):
        return None
    mean, spread, weight, bias = (
        one.data.astype(float) if one else unset for one, unset in zip(norm.inputs[1:], (0, 1, 1, 0))
    )
    with np.errstate(all="ignore"):
        gain = weight / (np.sqrt(spread + norm.options["eps"]) if norm.operator is BATCH_NORM else spread)
        shift = bias - mean * gain
    return _with_affine(match, gain, shift, {name: norm.options[name] for name in UNACTIVATED})


def _after_arithmetic(match: Match) -> Any:
    other, axes, shape = match["other"], [_output_axis(match.node("product"))], match["product"].shape
    if not _is_open(match) or other.data is None or not varies_within(other.shape, axes, shape):
        return None
    node, name = match.node("product"), match.node("arithmetic").operator.name
    # A model would keep the weights beside their scaled copy, to spare the epilogue of a long sum one term.
    is_deep = node.operator is LINEAR and node.inputs[0].shape[-1] >= _MANY_TERMS
    if is_deep and match.trace.graph.shelf and name in ("multiply", "divide") and other.data.size > 1:
        return None
    values = as_parameter(other.data, axes, shape).astype(float)
    with np.errstate(all="ignore"):
        affine = {
            "add": (1, values),
            "subtract": (1, -values),
            "multiply": (values, 0),
            "divide": (1 / values, 0),
        }
    return _with_affine(match, *affine[name], {})


def _with_residual(match: Match) -> Any:
    node, result, other = match.node("product"), match["product"], match["other"]
    if not _is_open(match) or other is result or (other.shape, other.dtype) != (result.shape, result.dtype):
        return None
    return match.apply(node.operator, (*node.inputs[:3], other), node.options)


RULES = [
    Rule(op("matmul", Capture("x"), Capture("weight")), _linear),
    Rule(op("matmul").named("matmul"), _by_kernel),
    Rule(op("batch_norm channel_norm", _product).named("norm"), _after_norm),
    Rule(op("add subtract multiply divide", _product, _other).named("arithmetic"), _after_arithmetic),
    Rule(op(PRODUCTS).named("product") + _other, _with_residual),
]
