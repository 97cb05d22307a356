"""These are the convolutions, and the windows that pooling shares. A 1-D input is an image of one row."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import LARGEST_EXTENT, Pair, integer
from fastnorm.graph.translating import require
from fastnorm.launch.conv.geometry import Geometry, geometry_of
from fastnorm.onnx.translations.table import Context, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.options import ConvOptions

Numbers = list[int] | None
AUTO_PADS = "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"


class ConvAttributes(NamedTuple):
    """Every kind of convolution has these attributes."""

    auto_pad: str = "NOTSET"
    dilations: Numbers = None
    group: int = 1
    kernel_shape: Numbers = None
    pads: Numbers = None
    strides: Numbers = None


def as_image(x: Traced) -> Traced:
    require(x.ndim >= 3, f"x must have at least 3 axes, not shape {x.shape}")
    return x[:, :, None] if x.ndim == 3 else x


def like_input(image: Traced, x: Traced) -> Traced:
    return image[:, :, 0] if x.ndim == 3 else image


def per_axis(x: Traced, name: str, values: Sequence[int] | None, default: int) -> list[int]:
    """Return an attribute's value for each spatial axis of `as_image(x)`. The default is also the minimum."""
    require(not values or len(values) == x.ndim - 2, f"{name} {values} does not fit shape {x.shape}")
    given = [integer("the node", name, value, default) for value in values or []]
    return [default] * (max(x.ndim - 2, 2) - len(given)) + given


def _explicit(x: Traced, pads: Numbers) -> list[Pair]:
    half = len(pads or []) // 2
    return list(
        zip(*(per_axis(x, "pads", pads and pads[side], 0) for side in (slice(half), slice(half, None))))
    )


def _extent(name: str, length: int, least: int) -> int:
    """Check a length as `integer` does, but leave a free length free."""
    return length if least <= length <= LARGEST_EXTENT else integer("the node", name, int(length), least)


def _split_padding(total: int, auto_pad: str) -> Pair:
    total = _extent("padding", max(total, 0), 0)
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def paddings_of(
    x: Traced, spans: Sequence[int], strides: Sequence[int], auto_pad: str, pads: Numbers
) -> list[Pair]:
    """Return the padding before and after each spatial axis."""
    if not auto_pad.startswith("SAME"):
        return _explicit(x, pads if auto_pad == "NOTSET" else None)
    axes = zip(as_image(x).shape[2:], spans, strides)
    return [
        _split_padding((length - 1) // stride * stride + span - length if span > 1 else 0, auto_pad)
        for length, span, stride in axes
    ]


def conv_windows(x: Traced, weight: Traced, given: ConvAttributes) -> tuple[list[int], list[int], list[int]]:
    """Return the strides, the dilations and the dilated kernel sizes."""
    require(weight.ndim == x.ndim, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    require(
        not given.kernel_shape or tuple(given.kernel_shape) == weight.shape[2:],
        f"kernel_shape {given.kernel_shape} is not that of the weights, {weight.shape}",
    )
    dilations = per_axis(x, "dilations", given.dilations, 1)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(as_image(weight).shape[2:], dilations)]
    return per_axis(x, "strides", given.strides, 1), dilations, spans


def _geometry(
    weight: Traced, strides: Sequence[int], dilations: Sequence[int], group: int, paddings: Sequence[Pair]
) -> Geometry:
    geometry = geometry_of(f"conv{len(strides)}d", weight.shape, strides, 0, dilations, group, len(strides))
    windows = tuple(
        window._replace(padding=before) for window, (before, _) in zip(geometry.windows, paddings)
    )
    return geometry._replace(windows=windows, padding_after=tuple(after for _, after in paddings))


def conv_geometry(x: Traced, weight: Traced, given: ConvAttributes) -> Geometry:
    require(x.ndim <= 4, f"only 1 or 2 spatial axes are supported, not shape {x.shape}")
    strides, dilations, spans = conv_windows(x, weight, given)
    paddings = paddings_of(x, spans, strides, given.auto_pad, given.pads)
    return _geometry(as_image(weight), strides, dilations, given.group, paddings)


def _by_planes(context: Context, convolve: Callable[[Traced], Traced], x: Traced, indices: Traced) -> Traced:
    """Convolve with one axis fewer. The planes at a row of `indices` are the channels of one output plane.

    An index outside x stands for a plane of zeros.
    """
    (batch, channels, depth, *plane), (outputs, taps) = x.shape, indices.shape
    with_zeros = np.pad(x, [(0, int(axis == 2)) for axis in range(x.ndim)])
    beyond = context.number(depth)
    taken = with_zeros[:, :, np.where(indices < 0, beyond, np.minimum(indices, beyond))]
    y = convolve(taken.swapaxes(1, 2).reshape(batch * outputs, channels * taps, *plane))
    return y.reshape(batch, outputs, *y.shape[1:]).swapaxes(1, 2)


def _check_bias(bias: Traced | None, channels: int) -> None:
    require(bias is None or bias.shape == (channels,), f"the bias must have shape ({channels},)")


def _convolved(
    context: Context,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    group: int,
    axes: Sequence[tuple[int, int, Pair]],
) -> Traced:
    """`axes` has the stride, the dilation and the paddings of each spatial axis."""
    strides, dilations, paddings = zip(*axes)
    if x.ndim <= 5:
        geometry = _geometry(weight, strides, dilations, group, paddings)
        _check_bias(bias, geometry.outputs)
        return apply(CONVOLUTIONS[x.ndim - 2], x, weight, bias, None, options=ConvOptions(geometry))
    filters, channels, taps, *plane = weight.shape
    require(x.shape[1] == channels * group, f"x must have {channels * group} channels, not {x.shape[1]}")
    room = x.shape[2] + sum(paddings[0]) - (taps - 1) * dilations[0]
    require(room > 0, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    starts = context.arange(-(-room // strides[0])) * strides[0] - context.number(paddings[0][0])
    flat = weight.reshape(filters, channels * taps, *plane)
    return _by_planes(
        context,
        lambda planes: _convolved(context, planes, flat, bias, group, axes[1:]),
        x,
        starts[:, None] + context.arange(taps) * dilations[0],
    )


@translates("Conv", attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _conv(
    context: Context, x: Traced, weight: Traced, bias: Traced | None = None, **attributes: Any
) -> Traced:
    strides, dilations, spans = conv_windows(x, weight, given := ConvAttributes(**attributes))
    axes = list(zip(strides, dilations, paddings_of(x, spans, strides, given.auto_pad, given.pads)))
    return like_input(_convolved(context, as_image(x), as_image(weight), bias, given.group, axes), x)


def _transposed(
    context: Context,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    group: int,
    axes: Sequence[tuple[int, int, Pair, int]],
) -> Traced:
    """`axes` has the stride, the dilation, the paddings and the output length of each spatial axis."""
    strides, dilations, paddings, lengths = zip(*axes)
    if x.ndim <= 5:
        geometry = _geometry(weight, strides, dilations, group, paddings)
        _check_bias(bias, geometry.channels)
        return apply(TRANSPOSED[x.ndim - 2], x, weight, bias, options=ConvOptions(geometry, plane=lengths))
    channels, filters, taps, *plane = weight.shape
    ends = context.arange(lengths[0]) + context.number(paddings[0][0])
    spread = ends[:, None] - context.arange(taps) * dilations[0]
    flat = weight.swapaxes(1, 2).reshape(channels * taps, filters, *plane)
    return _by_planes(
        context,
        lambda planes: _transposed(context, planes, flat, bias, group, axes[1:]),
        x,
        np.where(spread % strides[0] == 0, spread // strides[0], -1),
    )


@translates("ConvTranspose", attributes=ConvAttributes._fields, auto_pad=AUTO_PADS)
def _conv_transpose(
    context: Context,
    x: Traced,
    weight: Traced,
    bias: Traced | None = None,
    *,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    **attributes: Any,
) -> Traced:
    strides, dilations, spans = conv_windows(x, weight, given := ConvAttributes(**attributes))
    require(x.shape[1] == weight.shape[0], f"x must have {weight.shape[0]} channels, not {x.shape[1]}")
    lengths = as_image(x).shape[2:]
    reached = [(length - 1) * stride + span for length, stride, span in zip(lengths, strides, spans)]
    full = [end + extra for end, extra in zip(reached, per_axis(x, "output_padding", output_padding, 0))]
    if output_shape or given.auto_pad.startswith("SAME"):
        same = [length * stride for length, stride in zip(lengths, strides)]
        plane = per_axis(x, "output_shape", output_shape[2 - x.ndim :], 1) if output_shape else same
        paddings = [_split_padding(whole - wanted, given.auto_pad) for whole, wanted in zip(full, plane)]
    else:
        paddings = _explicit(x, given.pads if given.auto_pad == "NOTSET" else None)
        plane = [whole - sum(padding) for whole, padding in zip(full, paddings)]
    paddings = [(before, end - before - size) for (before, _), end, size in zip(paddings, reached, plane)]
    axes = list(
        zip(strides, dilations, paddings, (_extent("the output's size", length, 1) for length in plane))
    )
    return like_input(_transposed(context, as_image(x), as_image(weight), bias, given.group, axes), x)
