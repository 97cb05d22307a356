"""Products between a Dequantize and a Quantize run on their integers. Other conversions are written out."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Capture, Pattern, op, scalar
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import varying_axes
from fastnorm.graph.trace import Tracer
from fastnorm.graph.weights.constants import stored
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.matmul.integers import Rounding
from fastnorm.operand.syntax import apply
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


def _varies_only_along(value: Any, axis: int, rank: int) -> bool:
    return len(value.shape) <= rank and set(varying_axes(value.shape, rank)) <= {axis}


def _is_dense_or_depthwise(geometry: Geometry) -> bool:
    return geometry.groups == 1 or geometry.groups == geometry.channels == geometry.outputs


def _has_kernel(x: Value, zero: Value, weight: Value, weight_zero: Value, geometry: Geometry | None) -> bool:
    return (
        all(one.dtype.itemsize == 1 and one.dtype.kind in "iu" for one in (x, weight))
        and (x.dtype, weight.dtype) == (zero.dtype, weight_zero.dtype)
        and zero.like.size == 1
        and x.like.size != 0
        and weight.data is not None
        and weight_zero.data is not None
        and (_is_dense_or_depthwise(geometry) if geometry else weight.data.ndim == 2 and x.like.ndim > 0)
        and _varies_only_along(weight_zero, 0 if geometry else 1, weight.data.ndim)
    )


def _options(zero: Value, geometry: Geometry | None, dtype: np.dtype) -> IntegerProductOptions:
    # A zero point this low means that the values come from a ReLU or the like.
    is_small = zero.data is not None and bool(zero.data.max() < np.iinfo(zero.dtype).min + 32)
    return IntegerProductOptions(geometry, dtype, is_small)


def integer_product(x: Any, zero: Any, weight: Any, weight_zero: Any, geometry: Geometry | None) -> Any:
    """The exact sums of a matrix product or a convolution of traced bytes, as int32."""
    for values, zeros in ((x, zero), (weight, weight_zero)):
        if broadcast_shapes(values.shape, zeros.shape) != values.shape:
            raise ValueError(f"zero points of shape {zeros.shape} do not fit shape {values.shape}")
    if _has_kernel(x.value, zero.value, weight.value, weight_zero.value, geometry):
        options = _options(zero.value, geometry, _INT32)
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


def _is_out_of_range(gains: Tracer, scales: Tracer) -> bool:
    """Whether folding other factors into constant `scales` gave gains that overflowed or underflowed."""
    if gains.value.data is None or scales.value.data is None:
        return False
    is_tiny = (abs(gains.value.data) < np.finfo(FLOAT32).tiny) & (scales.value.data != 0)
    return bool(is_tiny.any() or not np.isfinite(gains.value.data).all())


def _before_view(match: Match) -> Tracer | None:
    view, (x, *parameters) = match.node("view"), match.node("converted").inputs
    moved = [match.apply(view.operator, [x], view.options)]
    for one in parameters:
        if one.like.size == 1:
            moved.append(match.traced(one).reshape(()))
        elif one.data is not None and x.data is not None:
            moved.append(stored(view.operator.run(view.options, np.broadcast_to(one.data, x.shape))))
        else:
            return None
    return match.apply(DEQUANTIZE, moved, None)


def _on_integers(match: Match) -> Tracer | None:
    node = match.node("product")
    (x, scale, zero), (weight, scales, zeros) = match.node("left").inputs, match.node("right").inputs
    geometry = node.options.geometry if isinstance(node.options, ConvOptions) else None
    bias = node.optional("bias")
    if not _has_kernel(x, zero, weight, zeros, geometry) or scale.like.size != 1:
        return None
    if not _varies_only_along(scales, 0 if geometry else 1, weight.like.ndim):
        return None
    if weight.like.size // weight.shape[0 if geometry else 1] > _MOST_TERMS:
        return None
    by_column = match.traced(scales).reshape(-1)
    gains = match.traced(scale).reshape(()) * by_column
    if _is_out_of_range(gains, by_column):
        return None
    options = _options(zero, geometry, FLOAT32)
    return match.apply(INTEGER_PRODUCT, (x, weight, zeros, zero, gains, bias, None), options)


def _open_product(match: Match, dtype: np.dtype) -> Node[IntegerProductOptions] | None:
    node, result = match.node("product", IntegerProductOptions), match["product"]
    return node if result.dtype == dtype and len(result.users) == 1 and not node.options.activation else None


def _as_floats(match: Match) -> Tracer | None:
    node = _open_product(match, _INT32)
    if node is None or match.root.dtype != FLOAT32:
        return None
    return match.apply(node.operator, node.inputs, node.options._replace(dtype=FLOAT32))


def _by_column(match: Match) -> Tracer | None:
    node, other, rank = _open_product(match, FLOAT32), match["other"], match["product"].like.ndim
    if node is None or other.dtype != FLOAT32 or other is match["product"] or node.optional("bias"):
        return None
    name = "gains" if match.node("arithmetic").operator.term == "multiply" else "bias"
    if node.optional(name) or not _varies_only_along(other, 1 if node.options.geometry else rank - 1, rank):
        return None
    inputs = node.inputs_with(**{name: match.traced(other).reshape(-1)})
    return match.apply(node.operator, inputs, node.options)


def _grid(match: Match, name: str) -> tuple[float, int] | None:
    """The scale and the zero point of a conversion of bytes, if they are constant numbers."""
    _, scale, zero = match.node(name).inputs
    step, level = scalar(scale), scalar(zero)
    return (
        (step, int(level)) if step and step > 0 and level is not None and zero.dtype.itemsize == 1 else None
    )


def _limits(match: Match, zero: int) -> tuple[int, int]:
    limits = np.iinfo(match.root.dtype)
    return 0 if "relu" in match else limits.min - zero, limits.max - zero


def _as_bytes(match: Match) -> Tracer | None:
    node, grid = _open_product(match, FLOAT32), _grid(match, "quantize")
    if node is None or grid is None:
        return None
    (step, zero), gains, bias = (
        grid,
        match.traced(node.optional("gains")),
        match.traced(node.optional("bias")),
    )
    gains = match.trace.constant(np.ones(1, FLOAT32)) if gains is None else gains
    if _is_out_of_range(levels := gains / step, gains):
        return None
    inputs = node.inputs_with(gains=levels, bias=None if bias is None else bias / step, residual=None)
    options = node.options._replace(dtype=match.root.dtype, rounding=Rounding(zero, _limits(match, zero)))
    return match.apply(node.operator, inputs, options)


def _with_residual(match: Match) -> Tracer | None:
    own, other, result = (_grid(match, name) for name in ("own", "other", "quantize"))
    node, residual = match.node("product", IntegerProductOptions), match.node("other").source
    if (
        not (own and other and result)
        or node.optional("residual")
        or residual.shape != match["product"].shape
    ):
        return None
    is_alone = (
        all(len(match[name].users) == 1 for name in ("product", "own", "sum")) and residual.data is None
    )
    if not is_alone or own[1] != node.options.rounding.zero or residual is match["product"]:
        return None
    (step, zero), limits = result, node.options.rounding.limits
    rounding = Rounding(zero, limits, own[0] / step, other[0] / step, other[1], _limits(match, zero))
    options = node.options._replace(dtype=match.root.dtype, rounding=rounding)
    return match.apply(node.operator, node.inputs_with(residual=residual), options)


def _pooled_first(match: Match) -> Tracer | None:
    options, (x, *parameters) = match.node("pool", PoolOptions).options, match.node("converted").inputs
    if options.nhwc or not _grid(match, "converted") or not pools_as_bytes(x.like, options.axes):
        return None
    pooled = match.apply(BYTE_MAX_POOL, [x], BytePoolOptions(options.axes))
    return match.apply(DEQUANTIZE, [pooled, *parameters], None)


def _unconverted(match: Match) -> Tracer | None:
    x, grid = match.node("converted").source, _grid(match, "converted")
    is_exact = grid and grid == _grid(match, "quantize") and 1e-30 < grid[0] < 1e30
    return match.traced(x) if is_exact and x.dtype == match.root.dtype else None


def _quantizing(pattern: Pattern) -> Pattern:
    return op(QUANTIZE, pattern | op(np.maximum, pattern, 0.0).named("relu")).named("quantize")


def _dequantized(match: Match) -> Tracer | None:
    x, scale, zero = map(match.traced, match.node("converted").inputs)
    is_zero = zero.value.data is not None and not zero.value.data.any()
    if is_zero:
        return x.astype(FLOAT32) * scale
    exact = FLOAT32 if x.dtype.itemsize <= 2 else np.dtype(np.int64)
    return (x.astype(exact) - zero.astype(exact)).astype(FLOAT32, copy=False) * scale


def _dequantized_bias(match: Match) -> Tracer | None:
    return _dequantized(match) if match.node("converted").source.dtype.itemsize > 1 else None


def _quantized(match: Match) -> Any:
    x, scale, zero = map(match.traced, match.node("converted").inputs)
    limits = np.iinfo(zero.dtype)
    levels = np.rint(x / scale) + zero.astype(FLOAT32)
    # A NaN gets the lowest level, as in ONNX Runtime.
    return np.minimum(np.where(levels > limits.min, levels, limits.min), limits.max).astype(zero.dtype)


_converted, _product = op(DEQUANTIZE).named("converted"), op(INTEGER_PRODUCT).named("product")
_factors = op(DEQUANTIZE).named("left"), op(DEQUANTIZE).named("right")
_sum = op(DEQUANTIZE, _product).named("own") + op(DEQUANTIZE).named("other")

RULES = [
    Rule(_converted, _dequantized_bias),
    Rule(op((RESHAPE, TRANSPOSE), _converted).named("view"), _before_view, shares=True),
    Rule(op(MAX_POOLS[2], _converted).named("pool"), _pooled_first, shares=True),
    Rule(op(QUANTIZE, _converted).named("quantize"), _unconverted, shares=True),
    Rule(op((MATMUL, CONV), *_factors).named("product"), _on_integers, shares=True),
    Rule(op(CAST, _product), _as_floats),
    Rule(op((np.multiply, np.add), _product, Capture("other")).named("arithmetic"), _by_column),
    Rule(_quantizing(_product), _as_bytes),
    Rule(_quantizing(_sum.named("sum")), _with_residual, shares=True),
]
WRITING_RULES = [Rule(_converted, _dequantized), Rule(op(QUANTIZE).named("converted"), _quantized)]
