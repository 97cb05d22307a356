"""Convolution, and the windows that pooling shares. One dimension is run as a single row of two."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import LARGEST_EXTENT, Pair, integer
from fastnorm.graph.trace import Tracer
from fastnorm.launch.conv.geometry import Geometry, geometry_of
from fastnorm.onnx.translations.table import Context, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.options import ConvOptions

Numbers = list[int] | None
AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class ConvAttributes(NamedTuple):
    """What every kind of convolution has."""

    auto_pad: str = "NOTSET"
    dilations: Numbers = None
    group: int = 1
    kernel_shape: Numbers = None
    pads: Numbers = None
    strides: Numbers = None


# For `translates`, where only signals and images are supported.
FLAT_CONV: dict[str, Any] = {
    "attributes": ConvAttributes._fields,
    "auto_pad": AUTO_PADS,
    "kernel_shape": lambda shape: len(shape) <= 2,
}


def as_image(x: Any) -> Any:
    require(x.ndim >= 3, f"x must have at least 3 axes, not shape {x.shape}")
    return x[:, :, None] if x.ndim == 3 else x


def like_input(image: Any, x: Any) -> Any:
    return image[:, :, 0] if x.ndim == 3 else image


def per_axis(x: Any, name: str, values: Sequence[int] | None, default: int) -> list[int]:
    """For each spatial axis of `as_image(x)`. The default is also the least."""
    require(not values or len(values) == x.ndim - 2, f"{name} {values} does not fit shape {x.shape}")
    given = [integer("the node", name, one, default) for one in values or []]
    return [default] * (max(x.ndim - 2, 2) - len(given)) + given


def _explicit(x: Any, pads: Numbers) -> list[Pair]:
    half = len(pads or []) // 2
    return list(
        zip(*(per_axis(x, "pads", pads and pads[one], 0) for one in (slice(half), slice(half, None))))
    )


def _extent(name: str, length: int, least: int) -> int:
    """As `integer`, which would fix a free length."""
    return length if least <= length <= LARGEST_EXTENT else integer("the node", name, int(length), least)


def _shared_out(total: int, auto_pad: str) -> Pair:
    total = _extent("padding", max(total, 0), 0)
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def paddings_of(
    x: Any, spans: Sequence[int], strides: Sequence[int], auto_pad: str, pads: Numbers
) -> list[Pair]:
    """Before and after, for each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return _explicit(x, pads if auto_pad == "NOTSET" else None)
    axes = zip(as_image(x).shape[2:], spans, strides)
    return [
        _shared_out((length - 1) // stride * stride + span - length if span > 1 else 0, auto_pad)
        for length, span, stride in axes
    ]


def _windows(x: Any, weight: Any, given: ConvAttributes) -> tuple[list[int], list[int], list[int]]:
    """The strides, the dilations and the spans."""
    require(weight.ndim == x.ndim, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    require(
        not given.kernel_shape or tuple(given.kernel_shape) == weight.shape[2:],
        f"kernel_shape {given.kernel_shape} is not that of the weights, {weight.shape}",
    )
    gaps = per_axis(x, "dilations", given.dilations, 1)
    spans = [(size - 1) * gap + 1 for size, gap in zip(as_image(weight).shape[2:], gaps)]
    return per_axis(x, "strides", given.strides, 1), gaps, spans


def _geometry(weight: Any, steps: Any, gaps: Any, group: int, paddings: Sequence[Pair]) -> Geometry:
    geometry = geometry_of(f"conv{len(steps)}d", weight.shape, steps, 0, gaps, group, len(steps))
    windows = tuple(
        window._replace(padding=before) for window, (before, _) in zip(geometry.windows, paddings)
    )
    return geometry._replace(windows=windows, padding_after=tuple(after for _, after in paddings))


def conv_geometry(x: Any, weight: Any, given: ConvAttributes) -> Geometry:
    require(x.ndim <= 4, f"only 1 or 2 spatial axes are supported, not shape {x.shape}")
    steps, gaps, spans = _windows(x, weight, given)
    paddings = paddings_of(x, spans, steps, given.auto_pad, given.pads)
    return _geometry(as_image(weight), steps, gaps, given.group, paddings)


def _by_planes(context: Context, convolve: Callable[[Any], Any], x: Any, places: Any) -> Any:
    """Convolve with one axis fewer. The planes at a row of `places` are the channels for one output plane.

    A place outside x is a plane of zeros.
    """
    (batch, channels, depth, *plane), (outputs, taps) = x.shape, places.shape
    with_zeros = np.pad(x, [(0, int(axis == 2)) for axis in range(x.ndim)])
    beyond = context.number(depth)
    taken = with_zeros[:, :, np.where(places < 0, beyond, np.minimum(places, beyond))]
    y = convolve(taken.swapaxes(1, 2).reshape(batch * outputs, channels * taps, *plane))
    return y.reshape(batch, outputs, *y.shape[1:]).swapaxes(1, 2)


def _check_bias(bias: Any, channels: int) -> None:
    require(bias is None or bias.shape == (channels,), f"the bias must have shape ({channels},)")


def _convolved(
    context: Context, x: Tracer, weight: Tracer, bias: Any, group: int, axes: Sequence[tuple[int, int, Pair]]
) -> Any:
    """`axes` has the stride, the dilation and the paddings of each."""
    steps, gaps, paddings = zip(*axes)
    if x.ndim <= 5:
        geometry = _geometry(weight, steps, gaps, group, paddings)
        _check_bias(bias, geometry.outputs)
        return apply(CONVOLUTIONS[x.ndim - 2], x, weight, bias, None, options=ConvOptions(geometry))
    filters, channels, taps, *plane = weight.shape
    require(x.shape[1] == channels * group, f"x must have {channels * group} channels, not {x.shape[1]}")
    room = x.shape[2] + sum(paddings[0]) - (taps - 1) * gaps[0]
    require(room > 0, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    starts = context.arange(-(-room // steps[0])) * steps[0] - context.number(paddings[0][0])
    flat = weight.reshape(filters, channels * taps, *plane)
    return _by_planes(
        context,
        lambda planes: _convolved(context, planes, flat, bias, group, axes[1:]),
        x,
        starts[:, None] + context.arange(taps) * gaps[0],
    )


@translates("Conv", attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _conv(context: Context, x: Tracer, weight: Tracer, bias: Tracer | None = None, **attributes: Any) -> Any:
    steps, gaps, spans = _windows(x, weight, given := ConvAttributes(**attributes))
    axes = list(zip(steps, gaps, paddings_of(x, spans, steps, given.auto_pad, given.pads)))
    return like_input(_convolved(context, as_image(x), as_image(weight), bias, given.group, axes), x)


def _transposed(
    context: Context, x: Any, weight: Any, bias: Any, group: int, axes: Sequence[tuple[int, int, Pair, int]]
) -> Any:
    """`axes` has the stride, the dilation, the paddings and the output's length of each."""
    steps, gaps, paddings, lengths = zip(*axes)
    if x.ndim <= 5:
        geometry = _geometry(weight, steps, gaps, group, paddings)
        _check_bias(bias, geometry.channels)
        return apply(TRANSPOSED[x.ndim - 2], x, weight, bias, options=ConvOptions(geometry, plane=lengths))
    channels, filters, taps, *plane = weight.shape
    ends = context.arange(lengths[0]) + context.number(paddings[0][0])
    spread = ends[:, None] - context.arange(taps) * gaps[0]
    flat = weight.swapaxes(1, 2).reshape(channels * taps, filters, *plane)
    return _by_planes(
        context,
        lambda planes: _transposed(context, planes, flat, bias, group, axes[1:]),
        x,
        np.where(spread % steps[0] == 0, spread // steps[0], -1),
    )


@translates("ConvTranspose", attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _conv_transpose(
    context: Context,
    x: Tracer,
    weight: Tracer,
    bias: Tracer | None = None,
    *,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    **attributes: Any,
) -> Any:
    steps, gaps, spans = _windows(x, weight, given := ConvAttributes(**attributes))
    require(x.shape[1] == weight.shape[0], f"x must have {weight.shape[0]} channels, not {x.shape[1]}")
    lengths = as_image(x).shape[2:]
    reached = [(length - 1) * step + span for length, step, span in zip(lengths, steps, spans)]
    full = [end + extra for end, extra in zip(reached, per_axis(x, "output_padding", output_padding, 0))]
    if output_shape or given.auto_pad.startswith("SAME"):
        same = [length * step for length, step in zip(lengths, steps)]
        plane = per_axis(x, "output_shape", output_shape[2 - x.ndim :], 1) if output_shape else same
        paddings = [_shared_out(whole - wanted, given.auto_pad) for whole, wanted in zip(full, plane)]
    else:
        paddings = _explicit(x, given.pads if given.auto_pad == "NOTSET" else None)
        plane = [whole - sum(padding) for whole, padding in zip(full, paddings)]
    paddings = [(before, end - before - size) for (before, _), end, size in zip(paddings, reached, plane)]
    axes = list(zip(steps, gaps, paddings, (_extent("the output's size", length, 1) for length in plane)))
    return like_input(_transposed(context, as_image(x), as_image(weight), bias, given.group, axes), x)
