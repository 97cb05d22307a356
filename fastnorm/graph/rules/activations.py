"""Activations and softmax written out, and activations fused into the step before them."""

import math
from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.passes.patterns import Capture, Pattern, op, reciprocal, reshaped, scalar, scaled, squared
from fastnorm.graph.passes.rewrite import Match, Rule
from fastnorm.graph.rules.broadcasts import padded
from fastnorm.graph.rules.products import PRODUCTS
from fastnorm.graph.trace import Tracer
from fastnorm.operators.base import reduced_shape
from fastnorm.operators.elementwise import ACTIVATIONS
from fastnorm.operators.norms import CHANNEL_NORM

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
_one_plus_exp = op("exp", op("negative", x) | x * -1.0) + 1.0
_sloped = x * Capture("slope")

_SPELLINGS = {
    "gelu": _half_of_x_times(op("erf", scaled(x, math.sqrt(0.5))) + 1.0),
    "gelu_tanh": _half_of_x_times(op("tanh", _tanh_argument) + 1.0),
    "silu": x * op("sigmoid", x) | x / _one_plus_exp,
    "sigmoid": reciprocal(_one_plus_exp) | op("expit", x),
    "relu": op("maximum", x, 0.0),
    "leaky_relu": op("where", op("greater greater_equal", x, 0.0), x, _sloped)
    | op("where", op("less less_equal", x, 0.0), _sloped, x),
}


def _keeps_negative_zero(match: Match) -> bool:
    """Unlike the kernel, NumPy's maximum may: it depends on the dtype, the operands' order and the CPU."""
    assert match.root.node is not None
    # Long enough for NumPy's vector loop and its remainder.
    zeros = np.full(67, -0.0, match["x"].dtype)
    operands = (zeros if one.data is None else one.data.ravel()[0] for one in match.root.node.inputs)
    return bool(np.signbit(np.maximum(*operands)).any())


def _activation(name: str, match: Match) -> Any:
    options = {"negative_slope": scalar(match["slope"])} if "slope" in match else {}
    # A slope that is not positive would show which of the comparisons decides about a zero.
    if not is_float(match["x"].dtype) or not all(0 < (slope or 0) < math.inf for slope in options.values()):
        return None
    if name == "relu" and match.trace.graph.exact and _keeps_negative_zero(match):
        return None
    return match.apply(ACTIVATIONS[name], [match.cast("x")], options)


_powers = op("exp", x - reshaped(op("max", x).named("max")).named("max as used")).named("powers")
_SOFTMAX = _powers / reshaped(op("sum", _powers).named("sum")).named("sum as used")


def _softmax(match: Match) -> Tracer | None:
    shape, axes = match["x"].shape, match.node("sum").options["axes"]
    if len(axes) != 1 or match.node("max").options["axes"] != axes or not is_float(match["x"].dtype):
        return None
    used = {padded(match[name].shape, len(shape)) for name in ("max as used", "sum as used")}
    return match.cast("x").softmax(axes[0]) if used == {reduced_shape(shape, axes)} else None


def _fused(match: Match) -> Tracer | None:
    producer, activation = match.node("producer"), match.node("activation")
    if not is_float(match["producer"].dtype):
        return None
    if producer.options["activation"] or (match.trace.graph.exact and producer.operator is not CHANNEL_NORM):
        return None
    options = producer.options | {"activation": activation.operator.name} | activation.options
    return match.redo(producer, producer.operator, producer.inputs, options)


def _fused_as(name: str, before: str | None, match: Match) -> Any:
    producer = match.node("producer")
    if (
        producer.options["activation"] != before
        or match.root.dtype != match["producer"].dtype
        or not is_float(match.root.dtype)
    ):
        return None
    return match.apply(producer.operator, producer.inputs, producer.options | {"activation": name})


def _up_to(pattern: Pattern, limit: float) -> Pattern:
    return op("minimum", op("relu", pattern), limit)


_product = op(f"{PRODUCTS} integer_product nibble_product").named("producer")
_norm = op("channel_norm batch_norm batch_norm_train group_norm instance_norm").named("producer")
_sixths = _up_to(_product + 3.0, 6.0)
_HARD_SWISH = _product * (_up_to(scaled(_product, 1 / 6) + 0.5, 1.0) | scaled(_sixths, 1 / 6)) | scaled(
    _product * _sixths, 1 / 6
)

RULES = [
    *(
        Rule(pattern, partial(_activation, name), exact=name.endswith("relu"))
        for name, pattern in _SPELLINGS.items()
    ),
    Rule(_SOFTMAX, _softmax),
]
FUSING_RULES = [
    Rule(op("relu leaky_relu", _product | _norm).named("activation"), _fused, exact=True),
    Rule((op("silu gelu sigmoid", _product | _norm) | op("gelu_tanh", _product)).named("activation"), _fused),
    Rule(op("minimum", _product, 6.0), partial(_fused_as, "relu6", "relu")),
    Rule(_HARD_SWISH, partial(_fused_as, "hard_swish", None)),
]
