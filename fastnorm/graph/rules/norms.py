"""Recognizes norms that are written out, up to their weight and bias."""

import math

import numpy as np

from fastnorm.arrays.arguments import Shape, is_float
from fastnorm.arrays.broadcasting import padded
from fastnorm.arrays.lengths import is_free
from fastnorm.graph.ir import Node, Value, are_constants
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
from fastnorm.graph.passes.rewrite import (
    Match,
    require,
    require_one_compute_type,
    require_or_report,
    required,
    rule,
)
from fastnorm.graph.rules.broadcasts import as_parameter, varies_within, varying_axes
from fastnorm.graph.rules.layers import activated
from fastnorm.operators import norms
from fastnorm.operators.base import Operator, Traced, along, count_over, other_axes, reduced_shape
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.norms.description import grouping
from fastnorm.operators.options import Axes, NormOptions, ReduceOptions
from fastnorm.operators.reductions import MEAN, SUM, VAR
from fastnorm.operators.shapes import RESHAPE

x, eps, scale = Capture("x"), Capture("eps"), Capture("scale")
# A statistic may be taken in a wider dtype, as in x.mean(dtype=np.float32).
_wide_x = x | op(CAST, x).named("wide x")
_MOMENTS = "mean", "second mean", "variance"
_CASTS = {"wide x"} | {form.format(name) for name in _MOMENTS for form in ("{} terms", "rounded {}")}


def _moment(operator: Operator[ReduceOptions], of: Pattern, name: str) -> Pattern:
    """A moment may be summed in a wider dtype and then rounded, as PyTorch's variance is."""
    wide = op(operator, op(CAST, of).named(f"{name} terms")).named(f"{name} reduction")
    rounded = op(CAST, reshaped(wide)).named(f"rounded {name}")
    return op(operator, of).named(f"{name} reduction") | rounded


def _average(of: Pattern, name: str) -> Pattern:
    total = reshaped(op(SUM, of).named(f"{name} reduction"))
    mean = _moment(MEAN, of, name)
    return (mean | total / Capture(f"{name} count") | total * Capture(f"{name} share")).named(name)


def _mean(name: str) -> Pattern:
    return reshaped(_average(_wide_x, name)).named(f"{name} as used")


def _mean_square(of: Pattern) -> Pattern:
    return _average(squared(of) | op(np.square, op(np.absolute, of)), "variance")


def _variance(of: Pattern) -> Pattern:
    var = _moment(VAR, of, "variance").named("variance")
    return var | op(np.square, op(np.sqrt, reshaped(var)))


def _normalized(centred: Pattern, variance: Pattern) -> Pattern:
    """Reshapes keep the order of a statistic's elements, so only its last shape needs checking."""
    spread = reshaped(reshaped(variance) + eps | variance)
    plain_root = reshaped(op(np.sqrt, spread) | spread**0.5)
    root = plain_root | reshaped(plain_root + Capture("eps outside"))
    inverse = reshaped(reciprocal(root) | spread**-0.5 | op(np.sqrt, reciprocal(spread)))
    root, inverse = root.named("root as used"), inverse.named("root as used")
    gain = reshaped((scale / root | scale * inverse).named("gain")).named("gain as used")
    return (
        centred / root
        | centred * inverse
        | centred * scale / root
        | centred * scale * inverse
        | centred * gain
    )


_second, _unrelated = x - _mean("second mean"), Capture("other input")
_MEASURED = _normalized(
    x - _mean("mean"),
    _variance(_wide_x | _second)
    | _mean_square(_second | _mean("second mean") - x)
    | _variance(_unrelated)
    | _mean_square(_unrelated),
)


def norms_over(rank: int, axes: Axes) -> list[tuple[Operator[NormOptions], NormOptions]]:
    """Return the norms that take their moments over these axes, the likeliest first."""
    kept = other_axes(rank, axes)
    layer = norms.LAYER_NORM, NormOptions(axis=-1 if axes == (rank - 1,) else axes)
    if len(kept) == 1 and kept != (0,):
        return [(norms.BATCH_NORM_TRAIN, NormOptions(channel_axis=kept[0])), layer]
    if len(kept) == 2 and kept[0] == 0:
        instance = norms.INSTANCE_NORM, NormOptions(channel_axis=kept[1])
        return [instance, layer] if rank > 3 else [layer, instance]
    return [layer]


def moment_axes(node: Node[NormOptions]) -> Axes:
    """Return the axes over which a layer, instance or batch norm takes its moments."""
    shape = node.source.shape
    if node.operator is norms.INSTANCE_NORM:
        return other_axes(len(shape), [0, node.options.channel_axis % len(shape)])
    return grouping(norms.NORMS[node.operator], shape, node.options).axes


def with_eps(operator: Operator[NormOptions], options: NormOptions, eps: float, wanted: bool) -> NormOptions:
    """Return the options with this eps, and with the statistics as results if those are `wanted`."""
    return options._replace(eps=eps, statistics=wanted and not norms.NORMS[operator].trains)


@np.errstate(all="ignore")
def as_arithmetic(match: Match, norm: Node[NormOptions]) -> Traced:
    """Write a batch norm with constant statistics as elementwise steps, which can be an epilogue."""
    (source, *numbers), options = norm.inputs, norm.options
    dtype = source.dtype
    require(dtype == match.root.dtype and dtype.itemsize >= 4, "the steps would round to a narrow dtype")
    require(are_constants(numbers), "the norm is not constant")
    mean, var, weight, bias = (
        value.constant.astype(float) if value else np.full(numbers[0].shape, unset)
        for value, unset in zip(numbers, (0, 1, 1, 0))
    )
    mean, gain, bias = (
        along(array.astype(dtype), [options.channel_axis % source.like.ndim], source.shape)
        for array in (mean, weight / np.sqrt(var + options.eps), bias)
    )
    return activated(match, (match.traced(source) - mean) * gain + bias, options)


def _root_shape(match: Match) -> Shape:
    """Return the shape in which the root meets x."""
    if "gain" not in match or match["gain"] is match["gain as used"]:
        return match["root as used"].shape
    require(
        match["gain"].like.size == match["root as used"].like.size, "a reshape mixes the root and the scale"
    )
    return match["gain as used"].shape


def _casts(match: Match) -> list[Value]:
    return [value for name, value in match.named.items() if name in _CASTS]


def _require_normalizable(match: Match) -> None:
    source = match["x"]
    require(is_float(source.dtype) and source.like.ndim > 0, "x is not an array of floats")
    require(all(np.can_cast(source.dtype, cast.dtype) for cast in _casts(match)), "a cast loses digits")
    _root_shape(match)


def _epsilon(match: Match) -> float:
    require_or_report("eps outside" not in match, "eps is added outside the root")
    require_or_report("eps" in match, "there is no eps inside the root")
    found = scalar(match["eps"])
    require_or_report(found is not None, "eps is not a constant scalar")
    assert found is not None
    require_or_report(0 < found < math.inf, f"eps is {found}, not positive and finite")
    return found


def _checked_axes(match: Match) -> Axes:
    shape, axes = match["x"].shape, match.node("variance reduction", ReduceOptions).options.axes
    count = count_over(shape, axes) if "other input" not in match else 0
    require_or_report(count, "the variance is not of the same centred input")
    for name in (name for name in _MOMENTS if name in match):
        what, options = name.split()[-1], match.node(f"{name} reduction", ReduceOptions).options
        require_or_report(options.axes == axes, "the mean and the variance are over different axes")
        divisor, share = match.named.get(f"{name} count"), match.named.get(f"{name} share")
        require_or_report(not (is_free(count) and (divisor or share)), "the element count is a free length")
        exact = (
            not divisor
            or (is_float(divisor.dtype) and scalar(divisor) == divisor.dtype.type(count))
            or scalar(divisor) == count
        )
        counted = exact and (not share or is_near(share, 1 / count)) and not options.ddof
        require_or_report(counted, f"the {what}'s divisor is not the element count, {count}")
        used = _root_shape(match) if name == "variance" else match[f"{name} as used"].shape
        require_or_report(
            padded(used, len(shape)) == reduced_shape(shape, axes),
            f"the {what} is broadcast along the wrong axis",
        )
    return axes


def _scaled(match: Match, normalized: Traced) -> Traced:
    """Multiply by the weight, if that was multiplied in before the division."""
    if "scale" not in match:
        return normalized
    weight = match.traced(match["scale"])
    if "gain" in match and match["gain"] is not match["gain as used"]:
        weight = np.broadcast_to(weight, match["gain"].shape).reshape(match["gain as used"].shape)
    return normalized * weight


def _from_moments(match: Match) -> Traced:
    _require_normalizable(match)
    axes, source = _checked_axes(match), match.cast("x")
    operator, options = norms_over(source.ndim, axes)[0]
    inputs: list[Traced | None] = [source, None, None]
    if "mean" not in match:
        operator, inputs = norms.RMS_NORM, inputs[:2]
        options = dict(norms_over(source.ndim, axes))[norms.LAYER_NORM]
    named = {
        match[name]: place
        for name, place in (("mean", 1), ("second mean", 1), ("variance", 2))
        if name in match
    }
    wanted = {value: place for value, place in named.items() if match.is_used_outside(value)}
    made = match.apply_all(operator, inputs, with_eps(operator, options, _epsilon(match), bool(wanted)))
    match.replacements = {value: made[place] for value, place in wanted.items()}
    # Every reduction of x in a wider dtype reads the same cast.
    match.staying = [cast for cast in _casts(match) if cast.node and cast.node.source is match["x"]]
    return _scaled(match, made[0])


@rule(_MEASURED, reported_as="norm")
def recognize_norm(match: Match) -> Traced:
    """The axes of the moments decide between a layer, an instance and a training batch norm.

    Before: (x - mean(x)) / sqrt(var(x) + eps)
    After: layer_norm(x, eps), which also gives the moments to their other users
    """
    return _from_moments(match)


@rule(_normalized(x, _mean_square(_wide_x)), reported_as="RMS norm")
def recognize_rms_norm(match: Match) -> Traced:
    """The mean may be written as a sum and a division.

    Before: x / sqrt(mean(x**2) + eps)
    After: rms_norm(x, eps)
    """
    return _from_moments(match)


def _channel_axis(statistic: Value, whole: Shape) -> int:
    """Return the one axis, never the batch's, along which a statistic has a value for each channel."""
    axes = (
        varying_axes(statistic.shape, len(whole))
        or [axis for axis in (1, len(whole) - 1) if whole[axis:][:1] == (1,)][:1]
    )
    is_per_channel = len(axes) == 1 and axes[0] and varies_within(statistic.shape, axes, whole)
    require(is_per_channel, "the mean is not one value for each channel")
    return axes[0]


@rule(_normalized(x - Capture("mean"), Capture("variance")), reported_as="batch norm")
def recognize_batch_norm(match: Match) -> Traced:
    """The statistics are given, one for each channel.

    Before: (x - mean) / sqrt(var + eps)
    After: batch_norm(x, mean, var, eps)
    """
    _require_normalizable(match)
    require("eps" in match, "there is no eps inside the root")
    shape = match["x"].shape
    axis = _channel_axis(match["mean"], shape)
    require(match["variance"].like.size == shape[axis], "the variance is not one value for each channel")
    require_or_report(
        padded(_root_shape(match), len(shape)) == padded(match["mean"].shape, len(shape)),
        "the mean and the variance are broadcast along different axes",
    )
    mean, var = (match.traced(match[name]).ravel() for name in ("mean", "variance"))
    options = NormOptions(_epsilon(match), channel_axis=axis)
    return _scaled(match, match.apply(norms.BATCH_NORM, (match.cast("x"), mean, var, None, None), options))


@rule((x - Capture("mean")) / Capture("divisor"), exact=True)
def recognize_channel_norm(match: Match) -> Traced:
    """Images are commonly normalized so, with a mean and a divisor for each channel.

    Before: (x - mean) / std
    After: channel_norm(x, mean, std)
    """
    source, mean, divisor = match["x"], match["mean"], match["divisor"]
    require_one_compute_type(source.dtype, mean.dtype, divisor.dtype)
    require(not is_free(mean.like.size) and mean.like.size > 1, "the mean is a scalar or of a free length")
    axis, rank = _channel_axis(mean, source.shape), source.like.ndim
    require(padded(divisor.shape, rank) == padded(mean.shape, rank), "the divisor has another shape")
    # Multiplying by 1 and adding -0 change no bit.
    weight, bias = (np.full(mean.like.size, neutral, source.dtype) for neutral in (1, -0.0))
    inputs = source, match.traced(mean).ravel(), match.traced(divisor).ravel(), weight, bias
    return match.apply(norms.CHANNEL_NORM, inputs, NormOptions(channel_axis=axis))


def _groups(view: Shape, kept: Axes, shape: Shape) -> tuple[int, int] | None:
    """Return the channel axis of `shape` and its groups, if `kept` are a view's samples and groups."""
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
    return (min(fitting, key=lambda axis: abs(axis - kept[1])), groups) if fitting else None


_in_view = op((norms.LAYER_NORM, norms.INSTANCE_NORM)).named("norm")
_weighted = _in_view | _in_view * Capture("weight")


@rule(op(RESHAPE, _weighted | _weighted + Capture("bias")))
def recognize_group_norm(match: Match) -> Traced:
    """Exporters write a group norm as a norm of a view that splits the channels into groups.

    Before: (instance_norm(x.reshape(batch, groups, ...)) * weight + bias).reshape(x.shape)
    After: group_norm(x, groups, weight, bias)
    """
    node, shape, view = match.node("norm", NormOptions), match.root.shape, match["norm"].shape
    kept = other_axes(len(view), moment_axes(node))
    axis, groups = required(_groups(view, kept, shape), "the view does not split the channels")
    require(not is_free(groups, shape[axis]), "the number of groups or channels is free")
    require(node.operator is not norms.LAYER_NORM or not any(node.parameters), "each element has a weight")
    require(match["norm"].dtype == match.root.dtype, "the dtype changes after the norm")
    outer = [match.named.get(name) for name in ("weight", "bias")]
    members = shape[axis] // groups
    parameters = [value and np.repeat(match.traced(value), members) for value in node.parameters]
    if any(outer):
        # The weight and the bias are applied in the view, where the channels are two axes.
        axes = kept[-1], kept[-1] + 1
        require(len(kept) == 2 and view[axes[1] :][:1] == (members,), "a group's channels are not an axis")
        require(len(node.results) == 1, "the norm's statistics are used")
        require(not (any(node.parameters) or node.options.activation), "the norm has its own parameters")
        require(
            all(varies_within(value.shape, axes, view) for value in outer if value),
            "a parameter varies along more than the channels",
        )
        dtype = match.root.dtype
        parameters = [
            value and as_parameter(match.traced(value), axes, view).ravel().astype(dtype, copy=False)
            for value in outer
        ]
    return match.redo(
        node,
        norms.GROUP_NORM,
        (match.traced(node.source).reshape(shape), *parameters),
        node.options._replace(num_groups=groups, channel_axis=axis),
    )
