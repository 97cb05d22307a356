"""Fuses into a norm the weight and the bias after it, and the sum before it."""

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES
from fastnorm.graph.ir import Node, Value, are_constants
from fastnorm.graph.passes.patterns import Capture, op
from fastnorm.graph.passes.rewrite import Match, NearMiss, may_depend_on, require, required, rule
from fastnorm.graph.rules import folding
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within
from fastnorm.graph.rules.norms import moment_axes, norms_over, with_eps
from fastnorm.operators import norms
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.norms.description import grouping
from fastnorm.operators.options import NormOptions

_SAME_MOMENTS = norms.LAYER_NORM, norms.INSTANCE_NORM, norms.BATCH_NORM_TRAIN
_WITH_BIAS = (*_SAME_MOMENTS, norms.GROUP_NORM, norms.BATCH_NORM, norms.CHANNEL_NORM)
_WITH_RESIDUAL = {norms.LAYER_NORM: norms.ADD_LAYER_NORM, norms.RMS_NORM: norms.ADD_RMS_NORM}


def _norm_for(
    node: Node[NormOptions], parameter: Value
) -> tuple[Operator[NormOptions], NormOptions, tuple[int, ...]]:
    """Return the norm with the moments of `node` whose weights lie along the axes that `parameter` does."""
    shape, choices = node.results[0].shape, [(node.operator, node.options)]
    if node.operator in _SAME_MOMENTS and not any(node.parameters) and node.options.eps:
        for operator, options in norms_over(len(shape), moment_axes(node)):
            options = with_eps(operator, options, node.options.eps, len(node.results) > 1)
            choices.append((operator, options))
    for operator, options in choices:
        axes = grouping(norms.NORMS[operator], shape, options).weight_axes
        if varies_within(parameter.shape, axes, shape):
            return operator, options, axes
    raise NearMiss("it is broadcast along the wrong axis")


def _is_neutral(value: Value | None, number: float) -> bool:
    if value is None or value.data is None:
        return value is None
    return bool(np.all((value.data == number) & (np.signbit(value.data) == np.signbit(number))))


@np.errstate(all="ignore")
def _combined(
    weight: Value | None, bias: Value | None, name: str, new: Value, dtype: np.dtype
) -> dict[str, np.ndarray]:
    """Fold a further weight or bias into the norm's constants, for which a half type is too narrow."""
    values = np.asarray(required(new.data, "the operand is not a constant"), float)
    offsets = np.asarray(bias.data if bias else 0, float)
    require(not folding.is_large(offsets), "the norm's bias is large")
    if name == "bias":
        require(not folding.is_lost_in(values, offsets), "the shift would round away in the bias")
        return {"bias": (offsets + values).astype(dtype)}
    scaled = folding.scaled_within_range(values, np.asarray(weight.data if weight else 1, float), dtype)
    gains = required(scaled, "a weight would overflow or be lost")
    require(not (folding.is_extreme(gains) or folding.is_large(offsets * values)), "the product is extreme")
    return {"weight": gains} | ({"bias": (offsets * values).astype(dtype)} if bias else {})


def _with_parameter(match: Match, name: str) -> Traced:
    node, result, parameter = match.node("norm", NormOptions), match["norm"], match[name]
    is_parameter = parameter.like.size != result.like.size or result.like.size in result.shape
    require(is_parameter and parameter is not result, "the operand is as large as the result")
    require(not node.options.activation, "the norm has an activation")
    require(len(result.users) == 1, "the norm has other users")
    require(not match.graph.exact or node.operator is norms.CHANNEL_NORM, "fusing could change a bit")
    weight, bias = node.optional("weight"), node.optional("bias")
    is_first = _is_neutral(bias, -0.0) and (name == "bias" or _is_neutral(weight, 1))
    if not is_first:
        require(not match.graph.exact, "folding could change a bit")
        require(are_constants((weight, bias, parameter)), "the parameters are not constants")
    require(len(node.results) == 1 or not may_depend_on(parameter, node), "it may come from the statistics")
    if match.root.dtype != result.dtype:
        raise NearMiss(f"it makes the result {match.root.dtype}")
    operator, options, axes = _norm_for(node, parameter)
    new = as_parameter(match.cast(name), axes, result.shape)
    # The kernels multiply the weight by 1 / std first, which may leave the range where the result does not.
    if name == "weight" and parameter.data is not None:
        require(not folding.is_extreme(parameter.data), "the weight is tiny or huge")
    changes = (
        {name: new}
        if is_first
        else _combined(weight, bias, name, match.value_of(new), COMPUTE_TYPES[result.dtype])
    )
    return match.redo(node, operator, node.inputs_with(**changes), options)


@rule(
    op((*_WITH_BIAS, norms.RMS_NORM)).named("norm") * Capture("weight"),
    exact=True,
    reported_as="a norm's weight",
)
def fuse_norm_weight(match: Match) -> Traced:
    """The axes of the weight decide between norms that have the same moments.

    Before: norm(x, w, b) * gain
    After: norm(x, w * gain, b * gain)
    """
    return _with_parameter(match, "weight")


@rule(op(_WITH_BIAS).named("norm") + Capture("bias"), exact=True, reported_as="a norm's bias")
def fuse_norm_bias(match: Match) -> Traced:
    """The axes of the bias decide between norms that have the same moments.

    Before: norm(x, w, b) + shift
    After: norm(x, w, b + shift)
    """
    return _with_parameter(match, "bias")


@rule(op((norms.LAYER_NORM, norms.RMS_NORM), op(np.add).named("total")).named("norm"))
def fuse_norm_residual(match: Match) -> Traced:
    """The fused step also gives the sum to its other users.

    Before: layer_norm(x + r), or rms_norm(x + r)
    After: add_layer_norm(x, r), or add_rms_norm(x, r)
    """
    node, total, root = match.node("norm", NormOptions), match.node("total"), match.root
    alike = all((term.shape, term.dtype) == (root.shape, root.dtype) for term in total.inputs)
    require(alike, "a term of the sum is broadcast or cast")
    require(len(node.results) == 1, "the norm's statistics are used")
    if len(match["total"].users) > 1 or match["total"] in node.parameters:
        require(
            not any(may_depend_on(value, total) for value in node.parameters), "a parameter needs the sum"
        )
    output, match.replacements[match["total"]] = match.apply_all(
        _WITH_RESIDUAL[node.operator], [*total.inputs, *node.parameters], node.options
    )
    return output
