"""Joins the layers of mobile networks, so that the wide images between them stay in the cache."""

import math
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.lengths import nominal
from fastnorm.executor.signatures.base import POINT
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.layouts import follows_a_choice
from fastnorm.graph.passes.patterns import Capture, op, scalar
from fastnorm.graph.passes.rewrite import Declined, Match, require, required, rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.layers import before_views, linear_behind, require_reorderable, require_same_rows
from fastnorm.launch.conv.algorithms.depthwise import suits_a_ring
from fastnorm.launch.conv.algorithms.pointwise import is_plain_product
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.images import kernel_axes
from fastnorm.operators.base import Traced
from fastnorm.operators.blocks import AVERAGING_BLOCK, GATED_CONV, MOBILE_BLOCK, BlockOptions, Rescaled
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import ConvOptions, LinearOptions, ReduceOptions
from fastnorm.operators.products import LINEAR
from fastnorm.operators.reductions import MEAN
from fastnorm.runtime.precision import effective

_conv = op(CONV).named("conv")
# An expansion sums all its terms in one go, which suits no more than these.
_MOST_TERMS = 256
# Each thread reads all the weights again for every few rows, so they have to stay in the second cache.
_MOST_WEIGHTS = 80_000
# On a smaller plane, starting each panel of channels takes longer than the rings save.
_FEWEST_PIXELS = 100
# Shorter rows leave too many means, and longer ones would make the rings too large.
_NARROWEST_SQUEEZED, _WIDEST_SQUEEZED = 10, 256
# Gating a filter costs about as much as gating this many pixels, since each thread does it.
_GATED_FILTER_COST = 3


class _Block(NamedTuple):
    """The parts of a block that is being joined."""

    x: Value
    weights: list[Value | None]
    options: BlockOptions


def _pixels(conv: Node[ConvOptions]) -> list[int]:
    batch, _, height, width = map(nominal, kernel_axes(conv.results[0].like, conv.options.nhwc).shape)
    return [batch, height, width]


def _is_in_float32(conv: Node[ConvOptions]) -> bool:
    values = conv.source, conv.input("weight"), conv.results[0]
    return conv.has_constant_weights and all(value.dtype == FLOAT32 for value in values)


def _is_pointwise(conv: Node[ConvOptions]) -> bool:
    """Return whether it is a small 1x1 layer for which no algorithm beats the direct sum."""
    return (
        _is_in_float32(conv)
        and conv.input("weight").like.size <= _MOST_WEIGHTS
        and is_plain_product(conv.options.geometry, math.prod(_pixels(conv)), conv.options.precision)
    )


def _joins_a_block(conv: Node[ConvOptions]) -> bool:
    _, height, width = _pixels(conv)
    return height * width >= _FEWEST_PIXELS and _is_pointwise(conv)


def _is_depthwise(conv: Node[ConvOptions]) -> bool:
    return suits_a_ring(conv.options.geometry) and _is_in_float32(conv) and not conv.optional("residual")


def _number_in(node: Node | None, term: str) -> tuple[Value, float] | None:
    """Return the image and the number, if the node is this arithmetic on the two."""
    if node and node.operator.term == term:
        for image, operand in (node.inputs, node.inputs[::-1]):
            number, result = scalar(operand), node.results[0]
            is_alike = image.dtype == result.dtype == FLOAT32 and image.like.ndim == result.like.ndim
            if number is not None and is_alike and image.data is None and not folding.is_extreme(number):
                return image, number
    return None


def _before_rescaling(value: Value) -> tuple[Value, float, float]:
    """Write the value as ``source * gain + shift``, through steps that nothing else reads."""
    gain, shift = 1.0, -0.0
    if value.has_one_use and (found := _number_in(value.node, "add")):
        value, shift = found
    if value.has_one_use and (found := _number_in(value.node, "multiply")):
        value, gain = found
    return value, gain, shift


def _expands(conv: Node[ConvOptions], depthwise: Node[ConvOptions]) -> bool:
    return (
        _joins_a_block(conv)
        and not conv.optional("residual")
        and conv.options.nhwc == depthwise.options.nhwc
        and conv.options.geometry.channels <= _MOST_TERMS
    )


def _will_expand(conv: Node[ConvOptions]) -> bool:
    """A layer between two depthwise ones goes with the second, whose rings then need no copy."""
    value = conv.results[0]
    for term in ("multiply", "add"):
        if value.has_one_use and _number_in(user := next(iter(value.users)), term):
            value = user.results[0]
    if not value.has_one_use:
        return False
    user = next(iter(value.users))
    return user.operator is CONV and _is_depthwise(user) and _expands(conv, user)


def _joined(match: Match, block: _Block, residual: Value | None = None) -> Traced:
    is_last = block.options.depthwise.conv.nhwc
    require(is_last or follows_a_choice(block.x), "the input may be planar")
    weights = [*block.weights, *[None] * (len(MOBILE_BLOCK.packs) - len(block.weights))]
    return match.apply(MOBILE_BLOCK, (block.x, residual, *weights), block.options)


def _as_convolution(match: Match, layer: Node[LinearOptions], like: Value, nhwc: bool) -> Node[ConvOptions]:
    """Add a convolution that does a linear layer's work, on rows that are the pixels of an image `like`."""
    require(layer.has_constant_weights, "the weights are not constants")
    x, weight, bias, residual = layer.inputs
    require(weight.like.size <= _MOST_WEIGHTS and weight.dtype == FLOAT32, "the layer cannot join")
    (outputs, channels), (batch, _, *plane) = weight.shape, kernel_axes(like.like, nhwc).shape

    def image(rows: Value) -> Traced:
        pixels = match.traced(rows).reshape(batch, *plane, rows.shape[-1])
        return pixels if nhwc else np.moveaxis(pixels, -1, 1)

    geometry = Geometry((POINT, POINT), (0, 0), channels, outputs, 1)
    activation, slope = layer.options.activation, layer.options.negative_slope
    filters = match.traced(weight).reshape(outputs, channels, 1, 1)
    options = ConvOptions(geometry, nhwc, activation=activation, negative_slope=slope)
    made = match.apply(CONV, (image(x), filters, bias, residual and image(residual)), options)
    return required(match.value_of(made).made_by(CONV), "the layer is a constant")


@rule(_conv)
def fuse_expansion(match: Match) -> Traced:
    """A depthwise layer reads the rows of a 1x1 layer, or of a linear one, as they are made.

    Before: depthwise(conv1x1(x) * gain + shift), where the two numbers are optional
    After: mobile_block(x)
    """
    conv = match.node("conv", ConvOptions)
    require(_is_depthwise(conv), "the layer is not depthwise, or has a rare window")
    source, gain, shift = _before_rescaling(conv.source)
    require(source.has_one_use, "the layer before has other uses")
    nhwc = conv.options.nhwc
    expand = source.made_by(CONV) or _as_convolution(match, linear_behind(source, nhwc), source, nhwc)
    require(_expands(expand, conv), "the layer before cannot join")
    options = BlockOptions(Rescaled(expand.options, gain, shift), Rescaled(conv.options), None)
    return _joined(match, _Block(expand.source, [*expand.weights, *conv.weights], options))


def _block_behind(value: Value) -> _Block:
    require(value.has_one_use, "the layer before has other uses")
    if node := value.made_by(MOBILE_BLOCK):
        require(not node.options.project, "the block is complete")
        return _Block(node.source, node.weights[: 2 * len(node.options.layers)], node.options)
    if (conv := value.made_by(CONV)) and _is_depthwise(conv):
        return _Block(conv.source, conv.weights, BlockOptions(None, Rescaled(conv.options), None))
    raise Declined("no depthwise layer comes before")


def _projected(match: Match, block: _Block, conv: Node[ConvOptions]) -> Traced:
    require(_joins_a_block(conv), "the layer cannot join")
    require(conv.options.nhwc == block.options.depthwise.conv.nhwc, "the layers have different channel axes")
    options = block.options._replace(project=Rescaled(conv.options))
    return _joined(
        match, _Block(block.x, [*block.weights, *conv.weights], options), conv.optional("residual")
    )


@rule(_conv)
def fuse_projection(match: Match) -> Traced:
    """A 1x1 layer reads the rows of a depthwise layer as they are made.

    Before: conv1x1(depthwise(x)), or conv1x1(mobile_block(x))
    After: mobile_block(x)
    """
    conv = match.node("conv", ConvOptions)
    block = _block_behind(conv.source)
    require(not _will_expand(conv), "the layer goes with the next one")
    return _projected(match, block, conv)


def _follows_a_convolution(linear: Node) -> bool:
    source, _ = before_views(linear.source)
    return bool(source.made_by(MOBILE_BLOCK) or source.made_by(CONV))


@rule(op(LINEAR).named("linear"), when=_follows_a_convolution)
def fuse_linear_projection(match: Match) -> Traced:
    """A linear layer over the pixels projects as a 1x1 layer does, as in SegFormer.

    Before: linear(pixels(depthwise(x))), or linear(pixels(mobile_block(x)))
    After: pixels(mobile_block(x))
    """
    linear = match.node("linear", LinearOptions)
    image, _ = before_views(linear.source)
    block = _block_behind(image)
    nhwc = block.options.depthwise.conv.nhwc
    require_same_rows(linear.source, True, nhwc)
    made = _projected(match, block, _as_convolution(match, linear, image, nhwc))
    return made if nhwc else np.moveaxis(made, 1, -1)


@rule(
    op((np.multiply, np.add), op((MOBILE_BLOCK, CONV)).named("layer"), Capture("number")).named("arithmetic")
)
def fuse_rescaling(match: Match) -> Traced:
    """A block scales and shifts its result by numbers, as in LCNet, more quickly than an epilogue would.

    Before: mobile_block(x) * gain + shift, or depthwise(x) * gain + shift
    After: mobile_block(x)
    """
    arithmetic, layer = match.node("arithmetic"), match["layer"]
    term = str(arithmetic.operator.term)
    source, number = required(_number_in(arithmetic, term), "the operand is not an ordinary number")
    require(source is layer and layer.has_one_use, "the layer has other uses")
    if node := layer.made_by(MOBILE_BLOCK):
        block, residual = _Block(node.source, node.weights, node.options), node.optional("residual")
    else:
        block, residual = _block_behind(layer), None
    last = block.options.project or block.options.depthwise
    require(last.shift == 0 and (term == "add" or last.gain == 1), "the layer is rescaled already")
    last = last._replace(shift=number) if term == "add" else last._replace(gain=number)
    options = block.options._replace(**{"project" if block.options.project else "depthwise": last})
    return _joined(match, block._replace(options=options), residual)


@rule(op(MEAN, op(MOBILE_BLOCK).named("block")).named("mean"), shares=True)
def fuse_squeeze(match: Match) -> Traced:
    """A block averages each row as it writes it, so that a squeeze need not read the image again.

    Before: mean(mobile_block(x), (2, 3))
    After: mean(row_means, (2, 3)), where _, row_means = mobile_block(x)
    """
    block, mean = match.node("block", BlockOptions), match.node("mean", ReduceOptions)
    conv = block.options.depthwise.conv
    axes = (1, 2) if conv.nhwc else (2, 3)
    require(not block.options.project and mean.options.axes == axes, "it is not a depthwise layer's squeeze")
    require(effective(conv.precision) != "high", "high precision keeps the order of the steps")
    width = nominal(match["block"].shape[axes[1]])
    require(_NARROWEST_SQUEEZED <= width <= _WIDEST_SQUEEZED, "the rows are too short or too long")
    image, row_means = match.apply_all(AVERAGING_BLOCK, block.inputs, block.options)
    match.replacements[match["block"]] = image
    return match.apply(MEAN, [row_means], mean.options)


def _activation_of(node: Node | None) -> str | None:
    """Name the node's arithmetic, or the activation that is fused into it."""
    if node is None:
        return None
    return node.options.activation if node.operator.takes_activation else node.operator.term


def _is_a_gate(value: Value) -> bool:
    """Return whether a sigmoid or a clip has made the value, so that no filter overflows when it is gated."""
    while (node := value.node) and node.operator.is_view:
        value = node.source
    if node and node.operator.term in ("multiply", "divide"):
        number = scalar(node.inputs[1])
        node = node.source.node if number and not folding.is_extreme(number) else None
    if node and node.operator.term == "minimum":
        return scalar(node.inputs[1]) in (1, 6) and _activation_of(node.source.node) == "relu"
    return _activation_of(node) in ("sigmoid", "relu6")


@rule(op(CONV, Capture("x") * Capture("gate")).named("conv"))
def fuse_gate(match: Match) -> Traced:
    """A squeeze-and-excite gate scales the next layer's filters, which are fewer than the pixels.

    Before: conv1x1(x * gate, w), where the gate has one pixel for each image
    After: conv1x1(x, w * gate)
    """
    conv, x, gate = match.node("conv", ConvOptions), match["x"], match["gate"]
    require(x.shape == conv.source.shape and gate.like.ndim == 4, "the operands are broadcast otherwise")
    image, factors = (kernel_axes(value.like, conv.options.nhwc).shape for value in (x, gate))
    require(factors == (*image[:2], 1, 1), "the gate has not one pixel for each image")
    require(x.dtype == gate.dtype == FLOAT32 and _is_a_gate(gate), "the factor is no gate")
    require(_is_pointwise(conv), "the layer cannot join")
    require(conv.options.nhwc or follows_a_choice(x), "the input may be planar")
    _, height, width = _pixels(conv)
    require(height * width >= _GATED_FILTER_COST * conv.options.geometry.outputs, "there are too few pixels")
    require_reorderable(match, conv)
    require(not folding.is_extreme(conv.input("weight").constant), "the weights are tiny or huge")
    return match.apply(GATED_CONV, (*conv.inputs_with(x=x), gate), conv.options)
