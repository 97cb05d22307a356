"""What a norm takes in from around it: a weight, a bias, and a sum before it."""

from typing import Any

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Capture, op
from fastnorm.graph.passes.rewrite import Match, Refusal, Rule, may_depend_on, require
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within
from fastnorm.graph.rules.norms import measuring, moment_axes, readings
from fastnorm.graph.trace import Tracer
from fastnorm.operators import norms
from fastnorm.operators.base import Operator
from fastnorm.operators.options import NormOptions

_SAME_MOMENTS = norms.LAYER_NORM, norms.INSTANCE_NORM, norms.BATCH_NORM_TRAIN
_WITH_BIAS = (*_SAME_MOMENTS, norms.GROUP_NORM, norms.BATCH_NORM, norms.CHANNEL_NORM)
_WITH_RESIDUAL = {norms.LAYER_NORM: norms.ADD_LAYER_NORM, norms.RMS_NORM: norms.ADD_RMS_NORM}


def _reading_for(
    node: Node[NormOptions], parameter: Value
) -> tuple[Operator[NormOptions], NormOptions, tuple[int, ...]]:
    """The norm with the moments of `node` whose weights lie along the axes that `parameter` does."""
    shape, choices = node.results[0].shape, [(node.operator, node.options)]
    if node.operator in _SAME_MOMENTS and not any(node.parameters) and node.options.eps:
        for operator, options in readings(len(shape), moment_axes(node)):
            options = measuring(operator, options, node.options.eps, len(node.results) > 1)
            choices.append((operator, options))
    for operator, options in choices:
        axes = norms.grouping(norms.NORMS[operator], shape, options).weight_axes
        if varies_within(parameter.shape, axes, shape):
            return operator, options, axes
    raise Refusal("it is broadcast along the wrong axis")


def _is_neutral(value: Value | None, number: float) -> bool:
    if value is None or value.data is None:
        return value is None
    return bool(np.all((value.data == number) & (np.signbit(value.data) == np.signbit(number))))


@np.errstate(all="ignore")
def _combined(
    weight: Value | None, bias: Value | None, name: str, new: Value, dtype: np.dtype
) -> dict[str, np.ndarray] | None:
    """The norm's constants with a further weight or bias in them, for which a half type is too narrow."""
    if new.data is None:
        return None
    values, offsets = np.asarray(new.data, float), np.asarray(bias.data if bias else 0, float)
    if folding.is_large(offsets):
        return None
    if name == "bias":
        return None if folding.is_lost_in(values, offsets) else {"bias": (offsets + values).astype(dtype)}
    gains = folding.scaled_within_range(values, np.asarray(weight.data if weight else 1, float), dtype)
    if gains is None or folding.is_extreme(gains) or folding.is_large(offsets * values):
        return None
    return {"weight": gains} | ({"bias": (offsets * values).astype(dtype)} if bias else {})


def _absorbed(match: Match) -> Tracer | None:
    node, name = match.node("norm", NormOptions), "weight" if "weight" in match else "bias"
    result, parameter = match["norm"], match[name]
    is_parameter = parameter.like.size != result.like.size or result.like.size in result.shape
    if node.options.activation or not is_parameter or len(result.users) > 1 or parameter is result:
        return None
    if match.trace.graph.exact and node.operator is not norms.CHANNEL_NORM:
        return None
    inputs: dict[str, Any] = dict(zip(node.operator.inputs, node.inputs))
    weight, bias = inputs["weight"], inputs.get("bias")
    unset = _is_neutral(bias, -0.0) and (name == "bias" or _is_neutral(weight, 1))
    if not unset and (
        match.trace.graph.exact or any(one and one.data is None for one in (weight, bias, parameter))
    ):
        return None
    if len(node.results) > 1 and may_depend_on(parameter, node):
        return None
    require(match.root.dtype == result.dtype, f"it makes the result {match.root.dtype}")
    operator, options, axes = _reading_for(node, parameter)
    new = as_parameter(match.cast(name), axes, result.shape)
    # The kernels multiply the weight by 1 / std first, which may leave the range where the result does not.
    if name == "weight" and parameter.data is not None and folding.is_extreme(parameter.data):
        return None
    if unset:
        inputs[name] = new
    elif changes := _combined(weight, bias, name, new.value, COMPUTE_TYPES[result.dtype]):
        inputs |= changes
    else:
        return None
    return match.redo(node, operator, list(inputs.values()), options)


def _after_sum(match: Match) -> Tracer | None:
    node, total = match.node("norm", NormOptions), match.node("total")
    alike = all((one.shape, one.dtype) == (match.root.shape, match.root.dtype) for one in total.inputs)
    shared = len(match["total"].users) > 1 or match["total"] in node.parameters
    if (
        not alike
        or len(node.results) > 1
        or (shared and any(may_depend_on(one, total) for one in node.parameters))
    ):
        return None
    inputs = [*total.inputs, *node.parameters]
    output, match.replacements[match["total"]] = match.apply(
        _WITH_RESIDUAL[node.operator], inputs, node.options
    )
    return output


RULES = [
    Rule(
        op((*_WITH_BIAS, norms.RMS_NORM)).named("norm") * Capture("weight"),
        _absorbed,
        "a norm's weight",
        exact=True,
    ),
    Rule(op(_WITH_BIAS).named("norm") + Capture("bias"), _absorbed, "a norm's bias", exact=True),
]
RESIDUAL_RULES = [
    Rule(op((norms.LAYER_NORM, norms.RMS_NORM), op(np.add).named("total")).named("norm"), _after_sum)
]
