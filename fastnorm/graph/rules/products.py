"""Folds and fuses the steps after a convolution or a linear layer into that layer."""

import math

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, is_float, is_half
from fastnorm.graph.ir import Node, are_constants
from fastnorm.graph.passes.patterns import Capture, op
from fastnorm.graph.passes.rewrite import Declined, Match, require, required, rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within
from fastnorm.graph.rules.layers import activated, require_affine
from fastnorm.graph.rules.norms import as_arithmetic
from fastnorm.operators.base import Operator, Traced, along
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.operators.norms import BATCH_NORM, CHANNEL_NORM
from fastnorm.operators.options import ConvOptions, LinearOptions, NormOptions
from fastnorm.operators.products import KERNEL_MATMUL, LINEAR, MATMUL

# These operators take a residual and an activation.
PRODUCTS: tuple[Operator, ...] = LINEAR, *CONVOLUTIONS.values()
_product, _operand = op((*PRODUCTS, *TRANSPOSED.values())).named("product"), Capture("operand")
_MANY_TERMS = 256


@rule(op(MATMUL, Capture("x"), Capture("weight")))
def matmul_to_linear(match: Match) -> Traced:
    """A linear layer packs its weights once.

    Before: x @ w, where w is a constant matrix
    After: linear(x, w.T)
    """
    x, weight = match["x"], match["weight"]
    require(weight.data is not None, "the right factor is not a constant")
    # An einsum gives its weights a batch of one.
    is_matrix = weight.like.ndim >= 2 and 0 < weight.like.size == math.prod(weight.shape[-2:])
    require(is_matrix, "the right factor is not one matrix")
    require(is_float(x.dtype) and x.dtype == match.root.dtype, "x is no float of the result's dtype")
    require(
        x.dtype == weight.dtype or (x.dtype == FLOAT32 and is_half(weight.dtype)),
        "the weights have another dtype",
    )
    transposed = match.traced(weight).reshape(weight.shape[-2:]).T
    return match.apply(LINEAR, (x, transposed, None, None), LinearOptions())


@rule(op(MATMUL).named("matmul"))
def matmul_to_kernel(match: Match) -> Traced:
    """Any other product runs on fastnorm's kernel, and not on NumPy's.

    Before: a @ b
    After: kernel_matmul(a, b)
    """
    node = match.node("matmul")
    require(node.operator is not KERNEL_MATMUL, "the product runs on the kernel already")
    return match.apply(KERNEL_MATMUL, node.inputs, None)


def _product_node(match: Match) -> Node[ConvOptions | LinearOptions]:
    return match.node("product")


def _output_axis(node: Node[ConvOptions | LinearOptions]) -> int:
    return (
        node.results[0].like.ndim - 1 if isinstance(node.options, LinearOptions) or node.options.nhwc else 1
    )


def _shares_its_weight(layer: Node) -> bool:
    return len(layer.input("weight").users) > 1


@rule(_product, when=_shares_its_weight)
def split_bias_from_shared_weight(match: Match) -> Traced:
    """A bias is packed with its weight, so layers that share only the weight would each pack a copy of it.

    Before: layer(x, w, b), where w goes with many biases
    After: layer(x, w) + b
    """
    node = _product_node(match)
    weight, bias, residual = node.input("weight"), node.optional("bias"), node.optional("residual")
    bias = required(bias, "there is no bias")
    weights, biases = (required(value.data, "the weights are not constants") for value in (weight, bias))
    require(bias.dtype == match.root.dtype and bias.dtype.itemsize >= 4, "the sum would be rounded twice")
    require(node.options.activation in (None, *ACTIVATIONS), "the activation has no step of its own")
    require(not match.graph.weight_copies.admit("bias", [weights], biases.tobytes()), "a copy is affordable")
    inputs = node.inputs_with(bias=None, residual=None) if residual else node.inputs_with(bias=None)
    total = match.apply(node.operator, inputs, node.options._replace(activation=None))
    total = total + along(match.traced(bias), [_output_axis(node)], match.root.shape)
    return activated(match, total + match.traced(residual) if residual else total, node.options)


def _require_open(match: Match) -> None:
    """Decline unless the product ends with its bias, and nothing else reads the result."""
    node, result = _product_node(match), match["product"]
    require_affine(node)
    require(len(result.users) == 1, "the product has other users")
    require(result.dtype == match.root.dtype, "the dtype changes after the product")


def _require_foldable(match: Match, activation: str | None) -> None:
    """Decline unless the product has constant weights to scale, and could take this activation."""
    node = _product_node(match)
    if node.operator in TRANSPOSED.values():
        groups = match.node("product", ConvOptions).options.geometry.groups
        require(not activation and groups == 1, "a transposed convolution folds no activation and no groups")
    require(node.has_constant_weights, "the weights are not constants")
    _require_open(match)
    match.require_room(node.input("weight"))


def _bias_of(match: Match) -> np.ndarray:
    node = _product_node(match)
    bias = node.optional("bias")
    return bias.constant.astype(float) if bias else np.zeros(match["product"].shape[_output_axis(node)])


def _folded(match: Match, gain: ArrayLike, biases: np.ndarray, norm: NormOptions | None = None) -> Traced:
    """Return the product with its weights times `gain` and with these biases, both float64 for each output.

    It takes on the activation of a `norm` that it replaces.
    """
    node, compute = _product_node(match), COMPUTE_TYPES[match.root.dtype]
    x, weight, _, *rest = node.inputs
    axis = int(node.operator in TRANSPOSED.values())  # of the weight's output channels
    require(folding.largest(biases) <= np.finfo(compute).max, "a bias overflows")
    require(not folding.is_extreme(gain), "the gain is tiny or huge")
    bias = biases.astype(compute)
    if np.any(np.not_equal(gain, 1)):
        require(
            not folding.has_exact_sums(weight.constant.swapaxes(0, axis)), "the layer's sums may be exact"
        )
        match.require_copy("gain", [weight.constant], np.asarray(gain).tobytes())
        negligible = folding.negligible_weights(biases, weight.like.size // len(biases), compute)
        shape = -1, *[1] * (weight.like.ndim - 1 - axis)
        scaled = folding.scaled_within_range(
            weight.constant, np.reshape(gain, shape), compute, negligible.reshape(shape)
        )
        weight = match.graph.made(required(scaled, "a weight would overflow or be lost"))
    else:
        match.require_copy("bias", [weight.constant], bias.tobytes())
    options = node.options
    if norm and norm.activation:
        options = options._replace(activation=norm.activation, negative_slope=norm.negative_slope)
    return match.apply(node.operator, (x, weight, bias, *rest), options)


@rule(op((BATCH_NORM, CHANNEL_NORM), _product).named("norm"), shares=True)
@np.errstate(all="ignore")
def fold_batch_norm(match: Match) -> Traced:
    """A batch norm that cannot be folded becomes arithmetic, which can be the layer's epilogue.

    Before: batch_norm(layer(x, w, b), mean, var, weight, bias)
    After: layer(x, w * gain, (b - mean) * gain + bias), where gain = weight / sqrt(var + eps)
    """
    norm = match.node("norm", NormOptions)
    axis = norm.options.channel_axis % match.root.like.ndim
    require(axis == _output_axis(_product_node(match)), "the norm's channels are not the layer's outputs")
    _require_foldable(match, norm.options.activation)
    require(are_constants(norm.parameters), "the norm is not constant")
    mean, spread, weight, bias = (
        value.constant.astype(float) if value else unset
        for value, unset in zip(norm.parameters, (0, 1, 1, 0))
    )
    divisor = np.sqrt(spread + norm.options.eps) if norm.operator is BATCH_NORM else spread
    offset = (_bias_of(match) - mean) / divisor
    try:
        require(not folding.is_large(offset), "the mean is large")
        return _folded(match, weight / divisor, offset * weight + bias, norm.options)
    except Declined:
        if norm.operator is not BATCH_NORM:
            raise
    return as_arithmetic(match, norm)


@rule(op((np.add, np.subtract, np.multiply, np.divide), _product, _operand).named("arithmetic"))
@np.errstate(all="ignore")
def fold_scale_or_bias(match: Match) -> Traced:
    """The operand is a constant for each output. Division and subtraction fold likewise.

    Before: layer(x, w, b) * gain, or layer(x, w, b) + shift
    After: layer(x, w * gain, b * gain), or layer(x, w, b + shift)
    """
    node, term = _product_node(match), match.node("arithmetic").operator.term
    axes, shape = [_output_axis(node)], match["product"].shape
    operand = required(match["operand"].data, "the operand is not a constant")
    require(varies_within(operand.shape, axes, shape), "the operand varies along more than the outputs")
    _require_foldable(match, None)
    values, bias = as_parameter(operand, axes, shape).astype(float), _bias_of(match)
    if term in ("add", "subtract"):
        require(not folding.is_lost_in(values, bias), "the shift would round away in the bias")
        gain, biases = np.ones(()), bias + values if term == "add" else bias - values
    else:
        # A model would keep the weights beside their scaled copy, to spare a long sum's epilogue one term.
        is_deep = node.operator is LINEAR and node.source.shape[-1] >= _MANY_TERMS
        require(not (is_deep and match.graph.shelf and operand.size > 1), "a scaled copy would not pay")
        gain = values if term == "multiply" else 1 / values
        biases = bias * gain
    require(not (folding.is_large(bias) or folding.is_large(biases)), "the bias is large")
    return _folded(match, gain, biases)


@rule(op(PRODUCTS).named("product") + _operand)
def fuse_residual(match: Match) -> Traced:
    """The layer adds the residual as it writes its result.

    Before: layer(x) + r
    After: layer(x, residual=r)
    """
    node, result, residual = _product_node(match), match["product"], match["operand"]
    _require_open(match)
    require(residual is not result, "the product is added to itself")
    require(
        (residual.shape, residual.dtype) == (result.shape, result.dtype), "the operand is broadcast or cast"
    )
    return match.apply(node.operator, node.inputs_with(residual=residual), node.options)
