"""Runs products between a Dequantize and a Quantize on integers, and expands the remaining conversions."""

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Capture, Pattern, op, scalar
from fastnorm.graph.passes.rewrite import Input, Match, require, required, rule
from fastnorm.graph.rules.broadcasts import varying_axes
from fastnorm.graph.trace import value_of
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.matmul.integers import Rounding
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import BytePoolOptions, ConvOptions, IntegerProductOptions, PoolOptions
from fastnorm.operators.pools import MAX_POOLS
from fastnorm.operators.products import EXACT_MATMUL, MATMUL
from fastnorm.operators.quantized import BYTE_MAX_POOL, DEQUANTIZE, INTEGER_PRODUCT, QUANTIZE, pools_as_bytes
from fastnorm.operators.shapes import RESHAPE, TRANSPOSE

_INT32 = np.dtype(np.int32)
# More products of bytes may overflow int32, where the floats that they stand for would not.
_MOST_TERMS = 2**31 // 255**2


def _varies_only_along(value: Value, axis: int, rank: int) -> bool:
    return len(value.shape) <= rank and set(varying_axes(value.shape, rank)) <= {axis}


def _is_dense_or_depthwise(geometry: Geometry) -> bool:
    return geometry.groups == 1 or geometry.groups == geometry.channels == geometry.outputs


def _has_kernel(x: Value, zero: Value, weight: Value, weight_zero: Value, geometry: Geometry | None) -> bool:
    return (
        all(factor.dtype.itemsize == 1 and factor.dtype.kind in "iu" for factor in (x, weight))
        and (x.dtype, weight.dtype) == (zero.dtype, weight_zero.dtype)
        and zero.like.size == 1
        and x.like.size != 0
        and weight.data is not None
        and weight_zero.data is not None
        and (_is_dense_or_depthwise(geometry) if geometry else weight.constant.ndim == 2 and x.like.ndim > 0)
        and _varies_only_along(weight_zero, 0 if geometry else 1, weight.constant.ndim)
    )


def _options(zero: Value, geometry: Geometry | None, dtype: np.dtype) -> IntegerProductOptions:
    # A zero point this low means that the values come from a ReLU or the like.
    is_small = zero.data is not None and bool(zero.data.max() < np.iinfo(zero.dtype).min + 32)
    return IntegerProductOptions(geometry, dtype, is_small)


def integer_product(
    x: Traced, zero: Traced, weight: Traced, weight_zero: Traced, geometry: Geometry | None
) -> Traced:
    """Return the exact sums of a matrix product or a convolution of traced bytes, as int32."""
    for values, zeros in ((x, zero), (weight, weight_zero)):
        if broadcast_shapes(values.shape, zeros.shape) != values.shape:
            raise ValueError(f"zero points of shape {zeros.shape} do not fit shape {values.shape}")
    if _has_kernel(value_of(x), value_of(zero), value_of(weight), value_of(weight_zero), geometry):
        options = _options(value_of(zero), geometry, _INT32)
        return apply(INTEGER_PRODUCT, x, weight, weight_zero, zero, None, None, None, options=options)
    # Floats hold these sums exactly.
    terms = weight.size // weight.shape[0] if geometry else x.shape[-1]
    dtype = FLOAT32 if type(terms) is int and terms <= 256 else np.dtype(float)
    a, b = x.astype(dtype) - zero.astype(dtype), weight.astype(dtype) - weight_zero.astype(dtype)
    if geometry:
        sums = apply(
            CONV, a, b, None, None, options=ConvOptions(geometry, algorithm="direct", precision="high")
        )
    else:
        sums = apply(EXACT_MATMUL, a, b)
    # Sums that overflow wrap around, as the kernel's do.
    return (sums if dtype == FLOAT32 else sums.astype(np.int64)).astype(_INT32)


def _require_in_range(gains: Traced, scales: Traced) -> None:
    """Decline if folding other factors into constant `scales` gave gains that overflowed or underflowed."""
    after, before = value_of(gains).data, value_of(scales).data
    if after is not None and before is not None:
        is_tiny = (abs(after) < np.finfo(FLOAT32).tiny) & (before != 0)
        require(not is_tiny.any() and np.isfinite(after).all(), "the combined scales leave float32's range")


_converted, _product = op(DEQUANTIZE).named("converted"), op(INTEGER_PRODUCT).named("product")


@rule(op((RESHAPE, TRANSPOSE), _converted).named("view"), shares=True)
def view_before_dequantize(match: Match) -> Traced:
    """The conversion moves towards the product that may absorb it.

    Before: view(dequantize(x, scale, zero))
    After: dequantize(view(x), view(scale), view(zero))
    """
    view, (x, *parameters) = match.node("view"), match.node("converted").inputs
    moved: list[Input] = [match.apply(view.operator, [x], view.options)]
    for parameter in parameters:
        if parameter.like.size == 1:
            moved.append(match.traced(parameter).reshape(()))
        else:
            require(parameter.data is not None and x.data is not None, "only constants have per-axis scales")
            moved.append(
                unbroadcast(view.operator.run(view.options, np.broadcast_to(parameter.constant, x.shape)))
            )
    return match.apply(DEQUANTIZE, moved, None)


@rule(
    op((MATMUL, CONV), op(DEQUANTIZE).named("left"), op(DEQUANTIZE).named("right")).named("product"),
    shares=True,
)
def multiply_integers(match: Match) -> Traced:
    """A matrix product or a convolution sums the bytes, and scales the sums.

    Before: dequantize(x, a) @ dequantize(w, b)
    After: integer_product(x, w, gains=a * b)
    """
    node = match.node("product")
    (x, scale, zero), (weight, scales, zeros) = match.node("left").inputs, match.node("right").inputs
    geometry = node.options.geometry if isinstance(node.options, ConvOptions) else None
    axis = 0 if geometry else 1  # of the weight's outputs
    require(_has_kernel(x, zero, weight, zeros, geometry), "no integer kernel takes these factors")
    require(scale.like.size == 1, "x has more than one scale")
    require(_varies_only_along(scales, axis, weight.like.ndim), "the weight's scales vary within a sum")
    require(weight.like.size // weight.shape[axis] <= _MOST_TERMS, "a sum may overflow int32")
    by_column = match.traced(scales).reshape(-1)
    gains = match.traced(scale).reshape(()) * by_column
    _require_in_range(gains, by_column)
    inputs = x, weight, zeros, zero, gains, node.optional("bias"), None
    return match.apply(INTEGER_PRODUCT, inputs, _options(zero, geometry, FLOAT32))


def _open_product(match: Match, dtype: np.dtype) -> Node[IntegerProductOptions]:
    """Return the product, if its output stage can still be changed."""
    node, result = match.node("product", IntegerProductOptions), match["product"]
    require(result.dtype == dtype, "the product has another dtype")
    require(len(result.users) == 1 and not node.options.activation, "it has other users or an activation")
    return node


@rule(op(CAST, _product))
def fuse_cast_to_float(match: Match) -> Traced:
    """The output stage converts the sums.

    Before: integer_product(x, w).astype(float32)
    After: integer_product(x, w, dtype=float32)
    """
    node = _open_product(match, _INT32)
    require(match.root.dtype == FLOAT32, "the cast is not to float32")
    return match.apply(node.operator, node.inputs, node.options._replace(dtype=FLOAT32))


@rule(op((np.multiply, np.add), _product, Capture("operand")).named("arithmetic"))
def fuse_output_scale_or_bias(match: Match) -> Traced:
    """The output stage applies one gain, and then one bias, to each output.

    Before: integer_product(x, w) * g, or integer_product(x, w) + b
    After: integer_product(x, w, gains=g), or integer_product(x, w, bias=b)
    """
    node, operand, rank = _open_product(match, FLOAT32), match["operand"], match["product"].like.ndim
    require(
        operand.dtype == FLOAT32 and operand is not match["product"], "the operand is no float32 parameter"
    )
    name = "gains" if match.node("arithmetic").operator.term == "multiply" else "bias"
    require(not (node.optional("bias") or node.optional(name)), "the output stage is past this point")
    axis = 1 if node.options.geometry else rank - 1
    require(_varies_only_along(operand, axis, rank), "the operand varies along more than the outputs")
    inputs = node.inputs_with(**{name: match.traced(operand).reshape(-1)})
    return match.apply(node.operator, inputs, node.options)


def _scale_and_zero(match: Match, name: str) -> tuple[float, int]:
    """Return the scale and the zero point of a conversion of bytes, which must be constant scalars."""
    _, scale, zero = match.node(name).inputs
    step = required(scalar(scale), "a scale is not a constant scalar")
    level = required(scalar(zero), "a zero point is not a constant scalar")
    require(step > 0 and zero.dtype.itemsize == 1, "the conversion is not of bytes by a positive scale")
    return step, int(level)


def _limits(match: Match, zero: int) -> tuple[int, int]:
    limits = np.iinfo(match.root.dtype)
    return 0 if "relu" in match else limits.min - zero, limits.max - zero


def _quantizing(pattern: Pattern) -> Pattern:
    return op(QUANTIZE, pattern | op(np.maximum, pattern, 0.0).named("relu")).named("quantize")


@rule(_quantizing(_product))
def fuse_quantize(match: Match) -> Traced:
    """The output stage requantizes, and a ReLU becomes its lower limit.

    Before: quantize(relu(integer_product(x, w, gains, bias)), scale, zero)
    After: integer_product(x, w, gains / scale, bias / scale), rounded to bytes
    """
    node, (step, zero) = _open_product(match, FLOAT32), _scale_and_zero(match, "quantize")
    gains = match.traced(node.optional("gains") or match.graph.constant(np.ones(1, FLOAT32)))
    bias = node.optional("bias")
    _require_in_range(levels := gains / step, gains)
    inputs = node.inputs_with(gains=levels, bias=match.traced(bias) / step if bias else None, residual=None)
    options = node.options._replace(dtype=match.root.dtype, rounding=Rounding(zero, _limits(match, zero)))
    return match.apply(node.operator, inputs, options)


_sum = op(DEQUANTIZE, _product).named("own") + op(DEQUANTIZE).named("residual")


@rule(_quantizing(_sum.named("sum")), shares=True)
def fuse_quantized_residual(match: Match) -> Traced:
    """The output stage adds a residual of bytes, and requantizes the sum.

    Before: quantize(dequantize(integer_product(x, w)) + dequantize(r))
    After: integer_product(x, w, residual=r), rounded to bytes
    """
    own_step, own_zero = _scale_and_zero(match, "own")
    added_step, added_zero = _scale_and_zero(match, "residual")
    step, zero = _scale_and_zero(match, "quantize")
    node, residual = match.node("product", IntegerProductOptions), match.node("residual").source
    require(not node.optional("residual"), "the product has a residual already")
    require(residual.shape == match["product"].shape, "the residual is broadcast")
    require(residual.data is None and residual is not match["product"], "it is a constant or the product")
    require(all(len(match[name].users) == 1 for name in ("product", "own", "sum")), "a step has other users")
    require(own_zero == node.options.rounding.zero, "the product is dequantized with another zero point")
    limits = node.options.rounding.limits
    rounding = Rounding(zero, limits, own_step / step, added_step / step, added_zero, _limits(match, zero))
    options = node.options._replace(dtype=match.root.dtype, rounding=rounding)
    return match.apply(node.operator, node.inputs_with(residual=residual), options)


@rule(op(MAX_POOLS[2], _converted).named("pool"), shares=True)
def max_pool_before_dequantize(match: Match) -> Traced:
    """A positive scale keeps the order of the values.

    Before: max_pool(dequantize(x))
    After: dequantize(max_pool(x))
    """
    options, (x, *parameters) = match.node("pool", PoolOptions).options, match.node("converted").inputs
    _scale_and_zero(match, "converted")
    require(not options.nhwc and pools_as_bytes(x.like, options.axes), "no kernel pools these bytes")
    pooled = match.apply(BYTE_MAX_POOL, [x], BytePoolOptions(options.axes))
    return match.apply(DEQUANTIZE, [pooled, *parameters], None)


@rule(op(QUANTIZE, _converted).named("quantize"), shares=True)
def cancel_requantize(match: Match) -> Traced:
    """Two conversions with the same scale and zero point undo each other.

    Before: quantize(dequantize(x, scale, zero), scale, zero)
    After: x
    """
    x, (step, zero) = match.node("converted").source, _scale_and_zero(match, "converted")
    is_same = (step, zero) == _scale_and_zero(match, "quantize") and x.dtype == match.root.dtype
    require(is_same, "the conversions differ")
    require(1e-30 < step < 1e30, "the scale is tiny or huge")
    return match.traced(x)


def _dequantized(match: Match) -> Traced:
    node = match.node("converted")
    (x, scale, zero), zeros = map(match.traced, node.inputs), node.input("zero").data
    if zeros is not None and not zeros.any():
        return x.astype(FLOAT32) * scale
    exact = FLOAT32 if x.dtype.itemsize <= 2 else np.dtype(np.int64)
    return (x.astype(exact) - zero.astype(exact)).astype(FLOAT32, copy=False) * scale


@rule(_converted)
def expand_bias_dequantize(match: Match) -> Traced:
    """Integers wider than bytes, as biases are, become floats before the products are matched.

    Before: dequantize(b, scale, zero)
    After: (b - zero) * scale
    """
    require(match.node("converted").source.dtype.itemsize > 1, "a product may yet take these bytes")
    return _dequantized(match)


@rule(_converted)
def expand_dequantize(match: Match) -> Traced:
    """A conversion that no product has absorbed becomes arithmetic.

    Before: dequantize(x, scale, zero)
    After: (x - zero) * scale
    """
    return _dequantized(match)


@rule(op(QUANTIZE).named("converted"))
def expand_quantize(match: Match) -> Traced:
    """A conversion that no product has absorbed becomes arithmetic.

    Before: quantize(x, scale, zero)
    After: clip(rint(x / scale) + zero, lowest, highest).astype(zero.dtype)
    """
    x, scale, zero = map(match.traced, match.node("converted").inputs)
    limits = np.iinfo(zero.dtype)
    levels = np.rint(x / scale) + zero.astype(FLOAT32)
    # A NaN gets the lowest level, as in ONNX Runtime.
    return np.minimum(np.where(levels > limits.min, levels, limits.min), limits.max).astype(zero.dtype)
