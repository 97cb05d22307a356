"""Activations and softmax written out, and activations fused into the step before them."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, is_float
from fastnorm.graph.passes.patterns import Capture, Pattern, op, reciprocal, reshaped, scalar, scaled, squared
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import padded
from fastnorm.graph.rules.products import PRODUCTS
from fastnorm.graph.trace import Tracer
from fastnorm.launch.elementwise.large_arrays import OF_FUNCTIONS, is_large
from fastnorm.operators.base import Operator, reduced_shape
from fastnorm.operators.elementwise import (
    ERF,
    EXPIT,
    GELU,
    GELU_TANH,
    LEAKY_RELU,
    RELU,
    SIGMOID,
    SILU,
    WHERE,
)
from fastnorm.operators.norms import BATCH_NORM, BATCH_NORM_TRAIN, CHANNEL_NORM, GROUP_NORM, INSTANCE_NORM
from fastnorm.operators.options import ActivationOptions, ReduceOptions
from fastnorm.operators.quantized import INTEGER_PRODUCT, NIBBLE_PRODUCT
from fastnorm.operators.reductions import MAX, SUM

x = Capture("x")


def _half_of_x_times(gate: Pattern) -> Pattern:
    return scaled(x, 0.5) * gate | scaled(x * gate, 0.5) | x * scaled(gate, 0.5)


_CUBIC, _STEEPNESS = 0.044715, math.sqrt(2 / math.pi)
_cubic_term = (
    scaled(x**3.0 | squared(x) * x, _CUBIC) | scaled(x, _CUBIC) * x * x | scaled(squared(x), _CUBIC) * x
)
_tanh_argument = scaled(x + _cubic_term, _STEEPNESS) | scaled(x, _STEEPNESS) * (
    (scaled(squared(x), _CUBIC) | scaled(x, _CUBIC) * x) + 1.0
)
_one_plus_exp = op(np.exp, op(np.negative, x) | x * -1.0) + 1.0
_sloped = x * Capture("slope")

_SPELLINGS = {
    GELU: _half_of_x_times(op(ERF, scaled(x, math.sqrt(0.5))) + 1.0),
    GELU_TANH: _half_of_x_times(op(np.tanh, _tanh_argument) + 1.0),
    SILU: x * op(SIGMOID, x) | x / _one_plus_exp,
    SIGMOID: reciprocal(_one_plus_exp) | op(EXPIT, x),
    RELU: op(np.maximum, x, 0.0),
    LEAKY_RELU: op(WHERE, op((np.greater, np.greater_equal), x, 0.0), x, _sloped)
    | op(WHERE, op((np.less, np.less_equal), x, 0.0), _sloped, x),
}


def _keeps_negative_zero(match: Match) -> bool:
    """Unlike the kernel, NumPy's maximum may: it depends on the dtype, the operands' order and the CPU."""
    assert match.root.node is not None
    if match.root.node.operator.in_numpy and is_large(match["x"].like, OF_FUNCTIONS["maximum"]):
        return True  # a Tensor this large has the elementwise machine's maximum, which may keep it too
    # Long enough for NumPy's vector loop and its remainder.
    zeros = np.full(67, -0.0, match["x"].dtype)
    operands = (zeros if one.data is None else one.data.ravel()[0] for one in match.root.node.inputs)
    return bool(np.signbit(np.maximum(*operands)).any())


def _activation(operator: Operator[ActivationOptions], match: Match) -> Any:
    slope = (scalar(match["slope"]) or 0) if "slope" in match else NEGATIVE_SLOPE
    # A slope that is not positive would show which of the comparisons decides about a zero.
    if not is_float(match["x"].dtype) or not 0 < slope < math.inf:
        return None
    if operator is RELU and match.trace.graph.exact and _keeps_negative_zero(match):
        return None
    return match.apply(operator, [match.cast("x")], ActivationOptions(slope))


_powers = op(np.exp, x - reshaped(op(MAX, x).named("max")).named("max as used")).named("powers")
_SOFTMAX = _powers / reshaped(op(SUM, _powers).named("sum")).named("sum as used")


def _softmax(match: Match) -> Tracer | None:
    shape, axes = match["x"].shape, match.node("sum", ReduceOptions).options.axes
    if (
        len(axes) != 1
        or match.node("max", ReduceOptions).options.axes != axes
        or not is_float(match["x"].dtype)
    ):
        return None
    used = {padded(match[name].shape, len(shape)) for name in ("max as used", "sum as used")}
    return match.cast("x").softmax(axes[0]) if used == {reduced_shape(shape, axes)} else None


def _fused(match: Match) -> Tracer | None:
    producer, activation = match.activated("producer"), match.node("activation", ActivationOptions)
    if not is_float(match["producer"].dtype):
        return None
    if producer.options.activation or (match.trace.graph.exact and producer.operator is not CHANNEL_NORM):
        return None
    options = producer.options._replace(
        activation=activation.operator.term, negative_slope=activation.options.negative_slope
    )
    return match.redo(producer, producer.operator, producer.inputs, options)


def _fused_as(name: str, before: str | None, match: Match) -> Any:
    producer = match.activated("producer")
    if (
        producer.options.activation != before
        or match.root.dtype != match["producer"].dtype
        or not is_float(match.root.dtype)
    ):
        return None
    return match.apply(producer.operator, producer.inputs, producer.options._replace(activation=name))


def _up_to(pattern: Pattern, limit: float) -> Pattern:
    return op(np.minimum, op(RELU, pattern), limit)


_product = op((*PRODUCTS, INTEGER_PRODUCT, NIBBLE_PRODUCT)).named("producer")
_norm = op((CHANNEL_NORM, BATCH_NORM, BATCH_NORM_TRAIN, GROUP_NORM, INSTANCE_NORM)).named("producer")
_sixths = _up_to(_product + 3.0, 6.0)
_HARD_SWISH = _product * (_up_to(scaled(_product, 1 / 6) + 0.5, 1.0) | scaled(_sixths, 1 / 6)) | scaled(
    _product * _sixths, 1 / 6
)

RULES = [
    *(
        Rule(pattern, partial(_activation, operator), exact=operator in (RELU, LEAKY_RELU))
        for operator, pattern in _SPELLINGS.items()
    ),
    Rule(_SOFTMAX, _softmax),
]
FUSING_RULES = [
    Rule(op((RELU, LEAKY_RELU), _product | _norm).named("activation"), _fused, exact=True),
    Rule((op((SILU, GELU, SIGMOID), _product | _norm) | op(GELU_TANH, _product)).named("activation"), _fused),
    Rule(op(np.minimum, _product, 6.0), partial(_fused_as, "relu6", "relu")),
    Rule(_HARD_SWISH, partial(_fused_as, "hard_swish", None)),
]
