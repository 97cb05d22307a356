"""Convolution and pooling. One dimension is run as a single row of two."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import LARGEST_EXTENT, Pair, integer, pair
from fastnorm.graph.rules.norms import UNACTIVATED
from fastnorm.jobs.convolver import Geometry, geometry_of
from fastnorm.jobs.pooling import sweep_of
from fastnorm.onnx.translations.arithmetic import mean
from fastnorm.onnx.translations.table import Context, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators import images
from fastnorm.operators.base import Operator

Numbers = list[int] | None
LIMITS: dict[str, Any] = {
    "auto_pad": ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "kernel_shape": lambda shape: len(shape) <= 2,
}


def as_image(x: Any) -> Any:
    require(x.ndim in (3, 4), f"only 1 or 2 spatial axes are supported, not shape {x.shape}")
    return x[:, :, None] if x.ndim == 3 else x


def like_input(image: Any, x: Any) -> Any:
    return image[:, :, 0] if x.ndim == 3 else image


def _pair(x: Any, name: str, values: Sequence[int] | None, default: int) -> Pair:
    require(not values or len(values) == x.ndim - 2, f"{name} {values} does not fit shape {x.shape}")
    return pair("the node", name, [default, default, *(values or [])][-2:], default)


def _explicit(x: Any, pads: Numbers) -> list[Pair]:
    half = len(pads or []) // 2
    return list(zip(_pair(x, "pads", pads and pads[:half], 0), _pair(x, "pads", pads and pads[half:], 0)))


def _extent(name: str, length: int, least: int) -> int:
    """As `integer`, which would fix a free length."""
    return length if least <= length <= LARGEST_EXTENT else integer("the node", name, int(length), least)


def _shared_out(total: int, auto_pad: str) -> Pair:
    total = _extent("padding", max(total, 0), 0)
    return (total // 2, total - total // 2) if auto_pad == "SAME_UPPER" else (total - total // 2, total // 2)


def _paddings(x: Any, spans: Sequence[int], strides: Pair, auto_pad: str, pads: Numbers) -> list[Pair]:
    """Before and after, for the rows and the columns."""
    if not auto_pad.startswith("SAME"):
        return _explicit(x, pads if auto_pad == "NOTSET" else None)
    axes = zip(as_image(x).shape[2:], spans, strides)
    return [
        _shared_out((length - 1) // stride * stride + span - length if span > 1 else 0, auto_pad)
        for length, span, stride in axes
    ]


def _unpadded(
    x: Any, weight: Any, kernel_shape: Numbers, strides: Numbers, dilations: Numbers, group: int
) -> tuple[Geometry, list[int]]:
    """The geometry, and how many rows and columns a window spans."""
    require(weight.ndim == x.ndim, f"weights of shape {weight.shape} do not fit shape {x.shape}")
    require(
        not kernel_shape or tuple(kernel_shape) == weight.shape[2:],
        f"kernel_shape {kernel_shape} is not that of the weights, {weight.shape}",
    )
    steps = _pair(x, "strides", strides, 1), 0, _pair(x, "dilations", dilations, 1)
    geometry = geometry_of("conv2d", as_image(weight).shape, *steps, group)
    return geometry, [(window.size - 1) * window.dilation + 1 for window in geometry.windows]


def _padded(geometry: Geometry, paddings: Sequence[Pair]) -> Geometry:
    down, across = (
        window._replace(padding=before) for window, (before, _) in zip(geometry.windows, paddings)
    )
    return geometry._replace(windows=(down, across), padding_after=(paddings[0][1], paddings[1][1]))


def conv_geometry(
    x: Any,
    weight: Any,
    auto_pad: str,
    dilations: Numbers,
    group: int,
    kernel_shape: Numbers,
    pads: Numbers,
    strides: Numbers,
) -> Geometry:
    geometry, spans = _unpadded(x, weight, kernel_shape, strides, dilations, group)
    return _padded(geometry, _paddings(x, spans, _pair(x, "strides", strides, 1), auto_pad, pads))


def _check_bias(bias: Any, channels: int) -> None:
    require(bias is None or bias.shape == (channels,), f"the bias must have shape ({channels},)")


@translates("Conv", **LIMITS)
def _conv(
    _: Context,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Any:
    geometry = conv_geometry(x, weight, auto_pad, dilations, group, kernel_shape, pads, strides)
    _check_bias(bias, geometry.outputs)
    options = {"geometry": geometry, "algorithm": "auto", "nhwc": False, **UNACTIVATED}
    return like_input(apply(images.CONV, as_image(x), as_image(weight), bias, None, **options), x)


@translates("ConvTranspose", **LIMITS)
def _conv_transpose(
    _: Context,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Numbers = None,
    group: int = 1,
    kernel_shape: Numbers = None,
    output_padding: Numbers = None,
    output_shape: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Any:
    geometry, spans = _unpadded(x, weight, kernel_shape, strides, dilations, group)
    require(x.shape[1] == geometry.outputs, f"x must have {geometry.outputs} channels, not {x.shape[1]}")
    _check_bias(bias, geometry.channels)
    lengths, steps = as_image(x).shape[2:], _pair(x, "strides", strides, 1)
    reached = [(length - 1) * step + span for length, step, span in zip(lengths, steps, spans)]
    full = [end + extra for end, extra in zip(reached, _pair(x, "output_padding", output_padding, 0))]
    if output_shape or auto_pad.startswith("SAME"):
        same = [length * step for length, step in zip(lengths, steps)]
        plane = _pair(x, "output_shape", output_shape[2 - x.ndim :], 1) if output_shape else same
        paddings = [_shared_out(whole - wanted, auto_pad) for whole, wanted in zip(full, plane)]
    else:
        paddings = _explicit(x, pads if auto_pad == "NOTSET" else None)
        plane = [whole - sum(padding) for whole, padding in zip(full, paddings)]
    paddings = [(before, end - before - size) for (before, _), end, size in zip(paddings, reached, plane)]
    options = {
        "geometry": _padded(geometry, paddings),
        "plane": tuple(_extent("the output's size", length, 1) for length in plane),
    }
    return like_input(apply(images.CONV_TRANSPOSE, as_image(x), as_image(weight), bias, **options), x)


def _pool(
    operator: Operator,
    x: Any,
    kernel_shape: Numbers,
    strides: Numbers,
    auto_pad: str,
    pads: Numbers,
    ceil_mode: int,
    **options: bool,
) -> Any:
    image, sizes, steps = (
        as_image(x),
        _pair(x, "kernel_shape", kernel_shape, 1),
        _pair(x, "strides", strides, 1),
    )
    paddings = _paddings(x, sizes, steps, auto_pad, pads)
    require(
        all(one < size for padding, size in zip(paddings, sizes) for one in padding),
        f"pads {pads} must be less than kernel_shape",
    )
    rounds_up = bool(ceil_mode) and not auto_pad.startswith("SAME")
    # ONNX's shape inference and ONNX Runtime round towards zero: up, for a window longer than its axis.
    axes = tuple(
        sweep_of(length, size, step, *padding, rounds_up or length + sum(padding) < size)
        for length, size, step, padding in zip(image.shape[2:], sizes, steps, paddings)
    )
    require(
        all(axis.outputs >= 0 < axis.length for axis in axes),
        f"kernel_shape {kernel_shape} does not fit shape {x.shape}",
    )
    if not all(axis.outputs for axis in axes):
        return like_input(np.empty((*x.shape[:2], *(axis.outputs for axis in axes)), x.dtype), x)
    return like_input(apply(operator, image, axes=axes, nhwc=False, **options), x)


_POOL_LIMITS: dict[str, Any] = {**LIMITS, "dilations": lambda steps: set(steps) <= {1}}


# The storage order concerns only the indices, which are refused.
@translates("MaxPool", outputs=1, **_POOL_LIMITS)
def _max_pool(
    _: Context,
    x: Any,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    storage_order: int = 0,
    strides: Numbers = None,
) -> Any:
    floats = x.astype(np.float32) if x.dtype.itemsize == 1 else x
    return _pool(images.MAX_POOL, floats, kernel_shape, strides, auto_pad, pads, ceil_mode).astype(
        x.dtype, copy=False
    )


@translates("AveragePool", **_POOL_LIMITS)
def _average_pool(
    _: Context,
    x: Any,
    *,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Any:
    return _pool(
        images.AVG_POOL,
        x,
        kernel_shape,
        strides,
        auto_pad,
        pads,
        ceil_mode,
        count_include_pad=bool(count_include_pad),
    )


translates("GlobalAveragePool")(lambda _, x: mean(x, tuple(range(2, x.ndim)), True))
translates("GlobalMaxPool")(lambda _, x: x.max(tuple(range(2, x.ndim)), keepdims=True))
