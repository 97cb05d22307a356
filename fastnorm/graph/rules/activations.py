"""Recognizes activations and softmax that are written out, and fuses activations into the step before."""

import math

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, is_float
from fastnorm.arrays.broadcasting import padded
from fastnorm.graph.passes.patterns import Capture, Pattern, op, reciprocal, reshaped, scalar, scaled, squared
from fastnorm.graph.passes.rewrite import Match, require, rule
from fastnorm.graph.rules.products import PRODUCTS
from fastnorm.launch.elementwise.large_arrays import OF_FUNCTIONS, is_large
from fastnorm.operators.base import Operator, Traced, reduced_shape
from fastnorm.operators.elementwise import ERF, EXPIT, GELU, GELU_TANH, LEAKY_RELU, RELU, SIGMOID, SILU, WHERE
from fastnorm.operators.norms import BATCH_NORM, BATCH_NORM_TRAIN, CHANNEL_NORM, GROUP_NORM, INSTANCE_NORM
from fastnorm.operators.options import ActivationOptions, AxisOptions, ReduceOptions
from fastnorm.operators.quantized import INTEGER_PRODUCT, NIBBLE_PRODUCT
from fastnorm.operators.reductions import MAX, SOFTMAX, SUM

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


def _activation(match: Match, operator: Operator[ActivationOptions], slope: float = NEGATIVE_SLOPE) -> Traced:
    require(is_float(match["x"].dtype), "x is not a float")
    return match.apply(operator, [match.cast("x")], ActivationOptions(slope))


@rule(_half_of_x_times(op(ERF, scaled(x, math.sqrt(0.5))) + 1.0))
def recognize_gelu(match: Match) -> Traced:
    """The factors may come in any order.

    Before: 0.5 * x * (1 + erf(x / sqrt(2)))
    After: gelu(x)
    """
    return _activation(match, GELU)


@rule(_half_of_x_times(op(np.tanh, _tanh_argument) + 1.0))
def recognize_gelu_tanh(match: Match) -> Traced:
    """The cubic may be factored.

    Before: 0.5 * x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)))
    After: gelu_tanh(x)
    """
    return _activation(match, GELU_TANH)


@rule(x * op(SIGMOID, x) | x / _one_plus_exp)
def recognize_silu(match: Match) -> Traced:
    """SiLU is also known as swish.

    Before: x * sigmoid(x), or x / (1 + exp(-x))
    After: silu(x)
    """
    return _activation(match, SILU)


@rule(reciprocal(_one_plus_exp) | op(EXPIT, x))
def recognize_sigmoid(match: Match) -> Traced:
    """SciPy's name for the sigmoid counts too.

    Before: 1 / (1 + exp(-x)), or expit(x)
    After: sigmoid(x)
    """
    return _activation(match, SIGMOID)


def _keeps_negative_zero(match: Match) -> bool:
    """Unlike the kernel, NumPy's maximum may keep -0, depending on the dtype, the order and the CPU."""
    assert match.root.node is not None
    if match.root.node.operator.in_numpy and is_large(match["x"].like, OF_FUNCTIONS["maximum"]):
        return True  # a Tensor this large has the elementwise machine's maximum, which may keep it too
    # This is long enough for NumPy's vector loop and its remainder.
    zeros = np.full(67, -0.0, match["x"].dtype)
    operands = (zeros if value.data is None else value.data.ravel()[0] for value in match.root.node.inputs)
    return bool(np.signbit(np.maximum(*operands)).any())


@rule(op(np.maximum, x, 0.0), exact=True)
def recognize_relu(match: Match) -> Traced:
    """An exact graph takes the kernel only if it gives a zero the sign that NumPy does.

    Before: maximum(x, 0)
    After: relu(x)
    """
    require(not (match.graph.exact and _keeps_negative_zero(match)), "NumPy keeps the sign of -0 here")
    return _activation(match, RELU)


@rule(
    op(WHERE, op((np.greater, np.greater_equal), x, 0.0), x, _sloped)
    | op(WHERE, op((np.less, np.less_equal), x, 0.0), _sloped, x),
    exact=True,
)
def recognize_leaky_relu(match: Match) -> Traced:
    """Any of the four comparisons with zero will do.

    Before: where(x > 0, x, x * slope)
    After: leaky_relu(x, slope)
    """
    slope = scalar(match["slope"]) or 0
    # Any other slope would show which of the comparisons decides about a zero.
    require(0 < slope < math.inf, "the slope is not a positive, finite constant")
    return _activation(match, LEAKY_RELU, slope)


_powers = op(np.exp, x - reshaped(op(MAX, x).named("max")).named("max as used")).named("powers")


@rule(_powers / reshaped(op(SUM, _powers).named("sum")).named("sum as used"))
def recognize_softmax(match: Match) -> Traced:
    """Only the stable form, which subtracts the maximum, is a softmax.

    Before: e / sum(e, axis), where e = exp(x - max(x, axis))
    After: softmax(x, axis)
    """
    shape, axes = match["x"].shape, match.node("sum", ReduceOptions).options.axes
    require(len(axes) == 1, "the sum is not over one axis")
    require(match.node("max", ReduceOptions).options.axes == axes, "the maximum is over another axis")
    require(is_float(match["x"].dtype), "x is not a float")
    used = {padded(match[name].shape, len(shape)) for name in ("max as used", "sum as used")}
    require(used == {reduced_shape(shape, axes)}, "the maximum or the sum is broadcast along the wrong axis")
    return match.apply(SOFTMAX, [match.cast("x")], AxisOptions(axes[0]))


_product = op((*PRODUCTS, INTEGER_PRODUCT, NIBBLE_PRODUCT)).named("producer")
_norm = op((CHANNEL_NORM, BATCH_NORM, BATCH_NORM_TRAIN, GROUP_NORM, INSTANCE_NORM)).named("producer")


def _fused(match: Match) -> Traced:
    producer, activation = match.activated("producer"), match.node("activation", ActivationOptions)
    require(is_float(match["producer"].dtype), "the step's result is not a float")
    require(not producer.options.activation, "the step has an activation already")
    require(not match.graph.exact or producer.operator is CHANNEL_NORM, "fusing could change a bit")
    options = producer.options._replace(
        activation=activation.operator.term, negative_slope=activation.options.negative_slope
    )
    return match.redo(producer, producer.operator, producer.inputs, options)


@rule(op((RELU, LEAKY_RELU), _product | _norm).named("activation"), exact=True)
def fuse_rectifier(match: Match) -> Traced:
    """A product or a norm over channels applies ReLU or leaky ReLU as it writes its result.

    Before: relu(layer(x))
    After: layer(x, activation="relu")
    """
    return _fused(match)


@rule((op((SILU, GELU, SIGMOID), _product | _norm) | op(GELU_TANH, _product)).named("activation"))
def fuse_smooth_activation(match: Match) -> Traced:
    """A product or a norm over channels applies SiLU, GELU or a sigmoid as it writes its result.

    Before: silu(layer(x))
    After: layer(x, activation="silu")
    """
    return _fused(match)


def _with_activation(match: Match, before: str | None, after: str) -> Traced:
    producer, dtype = match.activated("producer"), match.root.dtype
    require(producer.options.activation == before, "the step has another activation")
    require(
        dtype == match["producer"].dtype and is_float(dtype), "the result is not of the step's float type"
    )
    return match.apply(producer.operator, producer.inputs, producer.options._replace(activation=after))


@rule(op(np.minimum, _product, 6.0))
def fuse_relu6(match: Match) -> Traced:
    """The lower bound of the clip has been fused before.

    Before: minimum(product(x, activation="relu"), 6)
    After: product(x, activation="relu6")
    """
    return _with_activation(match, "relu", "relu6")


def _clipped(pattern: Pattern, limit: float) -> Pattern:
    return op(np.minimum, op(RELU, pattern), limit)


_sixths = _clipped(_product + 3.0, 6.0)
_hard_sigmoid = _clipped(scaled(_product, 1 / 6) + 0.5, 1.0) | scaled(_sixths, 1 / 6)


@rule(_product * _hard_sigmoid | scaled(_product * _sixths, 1 / 6))
def fuse_hard_swish(match: Match) -> Traced:
    """The division by 6 may come at any point.

    Before: y * clip(y + 3, 0, 6) / 6, where y = product(x)
    After: product(x, activation="hard_swish")
    """
    return _with_activation(match, None, "hard_swish")
