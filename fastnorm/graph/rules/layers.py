"""What several rules ask of a convolution or a linear layer, and of the views between two of them."""

from typing import TypeVar

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.arrays.memory import channels_last, lies_in
from fastnorm.arrays.region import NeedsCopy
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.rewrite import Declined, Match, require, require_one_compute_type, required
from fastnorm.graph.rules import folding
from fastnorm.operators.base import Traced
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.operators.options import Activated, ActivationOptions, ConvOptions, LinearOptions
from fastnorm.operators.products import LINEAR
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE
from fastnorm.runtime.precision import effective

LayerOptions = TypeVar("LayerOptions", bound=ConvOptions | LinearOptions)


def is_affine(layer: Node[LayerOptions]) -> bool:
    return not (layer.options.activation or layer.optional("residual"))


def require_affine(layer: Node[LayerOptions]) -> None:
    require(is_affine(layer), "it has an activation or a residual")


def activated(match: Match, y: Traced, options: Activated) -> Traced:
    """Apply the activation that a step's options name, as a step of its own."""
    name = options.activation
    return match.apply(ACTIVATIONS[name], [y], ActivationOptions(options.negative_slope)) if name else y


def require_reorderable(match: Match, layer: Node[LayerOptions]) -> None:
    """Decline unless the layer's sums may be reordered, and there is room for new weights."""
    x, weight, bias, _ = layer.inputs
    precision = layer.options.precision if isinstance(layer.options, ConvOptions) else "default"
    require(effective(precision) != "high", "high precision keeps the order of the steps")
    weight_type = COMPUTE_TYPES[weight.dtype] if layer.operator is LINEAR else weight.dtype
    require_one_compute_type(x.dtype, weight_type, match.root.dtype)
    require(layer.has_constant_weights, "the weights are not constants")
    match.require_room(weight)
    require(not (bias and folding.is_large(bias.constant)), "the bias is large")
    require(not folding.has_exact_sums(weight.constant), "the layer's sums may be exact")


def before_views(x: Value) -> tuple[Value, list[Node]]:
    """Return the value that x shows through reshapes and transposes that nothing else reads, and those."""
    views = []
    while x.node and x.node.operator in (RESHAPE, TRANSPOSE) and x.has_one_use:
        views.append(x.node)
        x = x.node.source
    return x, views[::-1]


def require_same_rows(x: Value, is_last: bool, source_is_last: bool) -> None:
    """Decline unless x's views keep each pixel's channels, and the order of the pixels.

    x, and the value before its views, each have the channels last or on axis 1.
    """
    source, views = before_views(x)
    before, after = (
        tuple(range(value.like.ndim)) if last else channels_last(value.like.ndim)
        for value, last in ((source, source_is_last), (x, is_last))
    )
    require(source.shape[before[-1]] == x.shape[after[-1]], "the views change the channels")
    region = source.laid_out(before)
    try:
        for view in views:
            region = view.operator.run(view.options, region)
    except NeedsCopy:
        raise Declined("the views reorder the rows") from None
    require(lies_in(region, source.dtype, after), "the views reorder the rows")


def linear_behind(x: Value, is_last: bool) -> Node[LinearOptions]:
    """Return the linear layer whose rows are those of x, in order. x has the channels last, or on axis 1."""
    source, _ = before_views(x)
    layer = required(source.made_by(LINEAR), "no linear layer comes before")
    require(source.has_one_use, "the first layer's result has other uses")
    require_same_rows(x, is_last, True)
    return layer
