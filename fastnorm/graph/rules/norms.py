"""Norms written out, up to their weight and bias."""

import math
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape, is_float
from fastnorm.arrays.lengths import is_free
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import (
    Capture,
    Pattern,
    is_near,
    op,
    reciprocal,
    reshaped,
    scalar,
    squared,
)
from fastnorm.graph.passes.rewrite import Match, Rule, require
from fastnorm.graph.rules.broadcasts import as_parameter, padded, varies_within, varying_axes
from fastnorm.graph.trace import Tracer
from fastnorm.operators import norms
from fastnorm.operators.base import Operator, along, count_over, other_axes, reduced_shape
from fastnorm.operators.elementwise import ACTIVATIONS, CAST
from fastnorm.operators.options import Activated, ActivationOptions, Axes, NormOptions, ReduceOptions
from fastnorm.operators.reductions import MEAN, SUM, VAR
from fastnorm.operators.shapes import RESHAPE

x, eps, scale = Capture("x"), Capture("eps"), Capture("scale")
# As in x.mean(dtype=np.float32).
_wide_x = x | op(CAST, x).named("wide x")


def _average(of: Pattern, name: str) -> Pattern:
    total = reshaped(op(SUM, of).named(f"{name} reduction"))
    mean = op(MEAN, of).named(f"{name} reduction")
    return (mean | total / Capture(f"{name} count") | total * Capture(f"{name} share")).named(name)


def _mean(name: str) -> Pattern:
    return reshaped(_average(_wide_x, name)).named(f"{name} as used")


def _mean_square(of: Pattern) -> Pattern:
    return _average(squared(of) | op(np.square, op(np.absolute, of)), "variance")


def _variance(of: Pattern) -> Pattern:
    var = op(VAR, of).named("variance reduction").named("variance")
    return var | op(np.square, op(np.sqrt, reshaped(var)))


def _normalized(centred: Pattern, variance: Pattern) -> Pattern:
    """Reshapes keep the order of a statistic's elements, so only its last shape needs checking."""
    spread = reshaped(reshaped(variance) + eps | variance)
    plain_root = reshaped(op(np.sqrt, spread) | spread**0.5)
    root = plain_root | reshaped(plain_root + Capture("eps outside"))
    inverse = reshaped(reciprocal(root) | spread**-0.5 | op(np.sqrt, reciprocal(spread))).named(
        "root as used"
    )
    root = root.named("root as used")
    gain = reshaped((scale / root | scale * inverse).named("gain")).named("gain as used")
    return (
        centred / root
        | centred * inverse
        | centred * scale / root
        | centred * scale * inverse
        | centred * gain
    )


_second, _other = x - _mean("second mean"), Capture("other input")
_MEASURED = _normalized(
    x - _mean("mean"),
    _variance(_wide_x | _second)
    | _mean_square(_second | _mean("second mean") - x)
    | _variance(_other)
    | _mean_square(_other),
)


def readings(rank: int, axes: Axes) -> list[tuple[Operator[NormOptions], NormOptions]]:
    """The norms that take their moments over these axes, the likeliest first."""
    kept = other_axes(rank, axes)
    layer = norms.LAYER_NORM, NormOptions(axis=-1 if axes == (rank - 1,) else axes)
    if len(kept) == 1 and kept != (0,):
        return [(norms.BATCH_NORM_TRAIN, NormOptions(channel_axis=kept[0])), layer]
    if len(kept) == 2 and kept[0] == 0:
        instance = norms.INSTANCE_NORM, NormOptions(channel_axis=kept[1])
        return [instance, layer] if rank > 3 else [layer, instance]
    return [layer]


def moment_axes(node: Node[NormOptions]) -> Axes:
    """Of a layer, instance or batch norm."""
    shape = node.source.shape
    if node.operator is norms.INSTANCE_NORM:
        return other_axes(len(shape), [0, node.options.channel_axis % len(shape)])
    return norms.grouping(norms.NORMS[node.operator], shape, node.options).axes


def measuring(operator: Operator[NormOptions], options: NormOptions, eps: float, wanted: bool) -> NormOptions:
    """The options of a reading with this eps, and with the statistics as results if those are `wanted`."""
    return options._replace(eps=eps, statistics=wanted and not norms.NORMS[operator].trains)


def activated(match: Match, y: Tracer, options: Activated) -> Tracer:
    """With the activation that a step's options name, as a step of its own."""
    name = options.activation
    return match.apply(ACTIVATIONS[name], [y], ActivationOptions(options.negative_slope)) if name else y


@np.errstate(all="ignore")
def as_arithmetic(match: Match, norm: Node[NormOptions]) -> Tracer | None:
    """A batch norm with constant statistics as elementwise steps, which can be another step's epilogue."""
    (source, *numbers), options = norm.inputs, norm.options
    dtype = source.dtype
    if dtype != match.root.dtype or dtype.itemsize < 4 or any(one and one.data is None for one in numbers):
        return None
    mean, var, weight, bias = (
        one.data.astype(float) if one else np.full(numbers[0].shape, unset)
        for one, unset in zip(numbers, (0, 1, 1, 0))
    )
    mean, gain, bias = (
        along(one.astype(dtype), [options.channel_axis % source.like.ndim], source.shape)
        for one in (mean, weight / np.sqrt(var + options.eps), bias)
    )
    return activated(match, (match.traced(source) - mean) * gain + bias, options)


def _root_shape(match: Match) -> Shape | None:
    """The shape in which the root meets x, or None if a reshape mixed it up with the scale."""
    if "gain" not in match or match["gain"] is match["gain as used"]:
        return match["root as used"].shape
    return match["gain as used"].shape if match["gain"].like.size == match["root as used"].like.size else None


def _applies(match: Match) -> bool:
    source = match["x"]
    lossless = np.can_cast(source.dtype, match.named.get("wide x", source).dtype)
    return is_float(source.dtype) and lossless and source.like.ndim > 0 and _root_shape(match) is not None


def _epsilon(match: Match) -> float:
    require("eps outside" not in match, "eps is added outside the root")
    require("eps" in match, "there is no eps inside the root")
    found = scalar(match["eps"])
    require(found is not None, "eps is not a constant scalar")
    assert found is not None
    require(0 < found < math.inf, f"eps is {found}, not positive and finite")
    return found


def _checked_axes(match: Match) -> Axes:
    shape, axes = match["x"].shape, match.node("variance reduction", ReduceOptions).options.axes
    count = count_over(shape, axes) if "other input" not in match else 0
    require(count, "the variance is not of the same centred input")
    for name in (name for name in ("mean", "second mean", "variance") if name in match):
        what, options = name.split()[-1], match.node(f"{name} reduction", ReduceOptions).options
        require(options.axes == axes, "the mean and the variance are over different axes")
        divisor, share = match.named.get(f"{name} count"), match.named.get(f"{name} share")
        require(not (is_free(count) and (divisor or share)), "the element count is a free length")
        exact = (
            not divisor
            or (is_float(divisor.dtype) and scalar(divisor) == divisor.dtype.type(count))
            or scalar(divisor) == count
        )
        counted = exact and (not share or is_near(share, 1 / count)) and not options.ddof
        require(counted, f"the {what}'s divisor is not the element count, {count}")
        used = _root_shape(match) if name == "variance" else match[f"{name} as used"].shape
        require(
            padded(used or (), len(shape)) == reduced_shape(shape, axes),
            f"the {what} is broadcast along the wrong axis",
        )
    return axes


def _scaled(match: Match, normalized: Any) -> Any:
    """Times the weight, if that was multiplied in before the division."""
    if "scale" not in match:
        return normalized
    weight = match.traced(match["scale"])
    if "gain" in match and match["gain"] is not match["gain as used"]:
        weight = np.broadcast_to(weight, match["gain"].shape).reshape(match["gain as used"].shape)
    return normalized * weight


def _measuring(match: Match) -> Tracer | None:
    if not _applies(match):
        return None
    axes, source = _checked_axes(match), match.cast("x")
    operator, options = readings(source.ndim, axes)[0]
    inputs = [source, None, None]
    if "mean" not in match:
        operator, options, inputs = (
            norms.RMS_NORM,
            dict(readings(source.ndim, axes))[norms.LAYER_NORM],
            inputs[:2],
        )
    named = {
        match[name]: place
        for name, place in (("mean", 1), ("second mean", 1), ("variance", 2))
        if name in match
    }
    wanted = {value: place for value, place in named.items() if match.is_used_outside(value)}
    made = match.apply(operator, inputs, measuring(operator, options, _epsilon(match), bool(wanted)))
    match.replacements = {value: made[place] for value, place in wanted.items()}
    return _scaled(match, made[0] if isinstance(made, tuple) else made)


def _channel_axis(statistic: Value, whole: Shape) -> int | None:
    """The one axis, never the batch's, along which a statistic has a value for each channel."""
    axes = (
        varying_axes(statistic.shape, len(whole))
        or [axis for axis in (1, len(whole) - 1) if whole[axis:][:1] == (1,)][:1]
    )
    return axes[0] if len(axes) == 1 and axes[0] and varies_within(statistic.shape, axes, whole) else None


def _given_statistics(match: Match) -> Tracer | None:
    shape = match["x"].shape
    axis = _channel_axis(match["mean"], shape) if _applies(match) and "eps" in match else None
    if axis is None or match["variance"].like.size != shape[axis]:
        return None
    used = padded(_root_shape(match) or (), len(shape))
    require(
        used == padded(match["mean"].shape, len(shape)),
        "the mean and the variance are broadcast along different axes",
    )
    mean, var = (match.traced(match[name]).ravel() for name in ("mean", "variance"))
    options = NormOptions(_epsilon(match), channel_axis=axis)
    return _scaled(match, match.apply(norms.BATCH_NORM, (match.cast("x"), mean, var, None, None), options))


def _given_divisor(match: Match) -> Tracer | None:
    source, mean, divisor = match["x"], match["mean"], match["divisor"]
    alike = source.dtype == mean.dtype == divisor.dtype and source.dtype in (FLOAT32, FLOAT64)
    axis = (
        _channel_axis(mean, source.shape)
        if alike and not is_free(mean.like.size) and mean.like.size > 1
        else None
    )
    if axis is None or padded(divisor.shape, source.like.ndim) != padded(mean.shape, source.like.ndim):
        return None
    # Multiplying by 1 and adding -0 change no bit.
    weight, bias = (np.full(mean.like.size, one, source.dtype) for one in (1, -0.0))
    inputs = source, match.traced(mean).ravel(), match.traced(divisor).ravel(), weight, bias
    return match.apply(norms.CHANNEL_NORM, inputs, NormOptions(channel_axis=axis))


def _groups(view: Shape, kept: Axes, shape: Shape) -> tuple[int, int] | None:
    """The channel axis of `shape` and the number of its groups, if `kept` are a view's samples and groups."""
    if kept == (0,) and shape and view[0] % shape[0] == 0:
        groups, size = view[0] // shape[0], math.prod(view[1:])
        # Whole trailing axes make a layer norm.
        whole = any(math.prod(shape[axis:]) == size for axis in range(len(shape)))
        return (1, groups) if not whole and len(shape) > 1 and shape[1] % groups == 0 else None
    if len(kept) != 2 or (kept[0], view[:1]) != (0, shape[:1]):
        return None
    groups, before = view[kept[1]], math.prod(view[: kept[1]])
    fitting = [
        axis
        for axis in range(1, len(shape))
        if math.prod(shape[:axis]) == before and shape[axis] % groups == 0
    ]
    return (min(fitting, key=lambda one: abs(one - kept[1])), groups) if fitting else None


def _grouped(match: Match) -> Tracer | None:
    """A norm of each (sample, group) of a view that splits the channels into groups."""
    node, shape, view = match.node("norm", NormOptions), match.root.shape, match["norm"].shape
    kept = other_axes(len(view), moment_axes(node))
    found = _groups(view, kept, shape)
    outer = [match.named.get(name) for name in ("weight", "bias")]
    per_element = node.operator is norms.LAYER_NORM and any(node.parameters)
    if (
        not found
        or is_free(found[1], shape[found[0]])
        or per_element
        or match["norm"].dtype != match.root.dtype
    ):
        return None
    axis, groups = found
    members = shape[axis] // groups
    parameters = [one and np.repeat(match.traced(one), members) for one in node.parameters]
    if any(outer):
        # Applied in the view, where the channels are two axes.
        axes = kept[-1], kept[-1] + 1
        if len(kept) != 2 or view[axes[1] :][:1] != (members,) or len(node.results) > 1:
            return None
        if any(node.parameters) or node.options.activation:
            return None
        if not all(varies_within(one.shape, axes, view) for one in outer if one):
            return None
        parameters = [
            one and as_parameter(match.traced(one), axes, view).ravel().astype(match.root.dtype, copy=False)
            for one in outer
        ]
    return match.redo(
        node,
        norms.GROUP_NORM,
        (match.traced(node.source).reshape(shape), *parameters),
        node.options._replace(num_groups=groups, channel_axis=axis),
    )


_in_view = op((norms.LAYER_NORM, norms.INSTANCE_NORM)).named("norm")
_weighted = _in_view | _in_view * Capture("weight")

RULES = [
    Rule(_MEASURED, _measuring, "norm"),
    Rule(_normalized(x, _mean_square(_wide_x)), _measuring, "RMS norm"),
    Rule(_normalized(x - Capture("mean"), Capture("variance")), _given_statistics, "batch norm"),
    Rule((x - Capture("mean")) / Capture("divisor"), _given_divisor, exact=True),
    Rule(op(RESHAPE, _weighted | _weighted + Capture("bias")), _grouped),
]
