"""These are the pooling operators. Pooling a few axes at a time gives the same result as all at once."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.graph.translating import require
from fastnorm.launch.pool.pooling import PoolAxis, pool_axis, unpooled
from fastnorm.onnx.translations.standard.arithmetic import mean
from fastnorm.onnx.translations.standard.resampling import float_indices
from fastnorm.onnx.translations.standard.scatters import scattered
from fastnorm.onnx.translations.standard.windows import (
    AUTO_PADS,
    Numbers,
    as_image,
    like_input,
    paddings_of,
    per_axis,
)
from fastnorm.onnx.translations.table import Context, along, listed, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.options import BytePoolOptions, PoolOptions
from fastnorm.operators.pools import AVG_POOLS, MAX_POOLS
from fastnorm.operators.quantized import BYTE_MAX_POOL, pools_as_bytes

_WINDOW = "auto_pad", "ceil_mode", "dilations", "kernel_shape", "pads", "strides"
# Where the kernels do not serve, each tap of a window along an axis is an operand of its own.
_MOST_TAPS = 1024


class _SpatialAxis(NamedTuple):
    number: int
    window: PoolAxis  # its size is the dilated size of a window
    dilation: int
    rounds_up: bool

    def taps(self, x: Traced, fill: Traced | float) -> list[Traced]:
        """Return, for each position in a window, its values in all windows."""
        _, span, stride, before, after, outputs = self.window
        require(
            span <= _MOST_TAPS * self.dilation,
            f"a window of over {_MOST_TAPS} values a side is not supported",
        )
        reach = (outputs - 1) * stride + 1
        widths = [(0, 0)] * x.ndim
        # This padding is enough for any length, so that one plan takes them all.
        widths[self.number] = before, after + (stride - 1) * self.rounds_up
        if any(widths[self.number]):
            x = np.pad(x, widths, constant_values=fill)
        whole = [slice(None)] * self.number
        return [x[(*whole, slice(at, at + reach, stride))] for at in range(0, span, self.dilation)]

    def sums(self, x: Traced) -> Traced:
        return reduce(np.add, self.taps(x, 0))


def _axes(
    x: Traced,
    kernel_shape: Numbers,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Numbers = None,
    pads: Numbers = None,
    strides: Numbers = None,
) -> list[_SpatialAxis]:
    """Describe the spatial axes of `as_image(x)`."""
    lengths, strides = as_image(x).shape[2:], per_axis(x, "strides", strides, 1)
    sizes = per_axis(x, "kernel_shape", kernel_shape, 1)
    dilations = [
        dilation if size > 1 else 1 for size, dilation in zip(sizes, per_axis(x, "dilations", dilations, 1))
    ]
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    paddings = paddings_of(x, spans, strides, auto_pad, pads)
    require(
        all(pad < span for padding, span in zip(paddings, spans) for pad in padding),
        f"pads {pads} must be less than kernel_shape",
    )
    rounds_up = bool(ceil_mode) and not auto_pad.startswith("SAME")
    # ONNX's shape inference and ONNX Runtime round towards zero: up, for a window longer than its axis.
    round_ups = [
        rounds_up or length + sum(pair) < span for length, pair, span in zip(lengths, paddings, spans)
    ]
    windows = list(map(pool_axis, lengths, spans, strides, *zip(*paddings), round_ups))
    require(
        all(window.outputs >= 0 < window.length for window in windows),
        f"kernel_shape {kernel_shape} does not fit shape {x.shape}",
    )
    return [
        _SpatialAxis(number, *fields) for number, fields in enumerate(zip(windows, dilations, round_ups), 2)
    ]


def _empty_result(context: Context, x: Traced, axes: Sequence[_SpatialAxis]) -> Traced | None:
    """Return the result if it is empty, and otherwise None."""
    shape = *x.shape[:2], *(axis.window.outputs for axis in axes)
    return None if all(shape) else like_input(context.zeros(shape, x.dtype), x)


def _is_dilated(axes: Sequence[_SpatialAxis]) -> bool:
    return any(axis.dilation > 1 for axis in axes)


def _by_kernel(
    operators: dict[int, Operator[PoolOptions]],
    x: Traced,
    windows: Sequence[PoolAxis],
    count_include_pad: bool | None = None,
) -> Traced:
    if x.ndim <= 5:
        return apply(operators[x.ndim - 2], x, options=PoolOptions(tuple(windows), False, count_include_pad))
    batch, channels, depth, *plane = x.shape
    planes = _by_kernel(operators, x.reshape(batch, channels * depth, *plane), windows[1:], count_include_pad)
    rows = planes.reshape(batch, channels, depth, pixels := math.prod(planes.shape[2:]))
    pooled = _by_kernel(operators, rows, (windows[0], unpooled(pixels)), count_include_pad)
    return pooled.reshape(*pooled.shape[:3], *planes.shape[2:])


def _maxima_and_indices(
    context: Context, x: Traced, axes: Sequence[_SpatialAxis], by_columns: bool
) -> tuple[Traced, Traced]:
    """The indices are flat ones into x. Of equal maxima, the first in C order counts."""
    plane, pixels = x.shape[2:], math.prod(x.shape[2:])
    starts = context.arange(x.shape[0] * x.shape[1]) * context.number(pixels)
    # As floats, the indices are chosen in the same pass as the maxima.
    indices = float_indices(context, pixels).reshape(1, 1, *plane)
    nowhere = context.number(pixels - 1).astype(indices.dtype)
    for axis in axes:
        taps = axis.taps(x, -np.inf)
        x = reduce(np.maximum, taps)
        found = zip(taps, axis.taps(indices, nowhere))
        indices = reduce(
            np.minimum, (np.where((tap == x) | np.isnan(tap), index, nowhere) for tap, index in found)
        )
    indices = indices.astype(np.int64)
    if by_columns:
        indices = context.arange(pixels).reshape(plane[::-1]).transpose().ravel()[indices]
    return x, indices + starts.reshape(*x.shape[:2], *[1] * len(plane))


@translates("MaxPool", attributes=_WINDOW, auto_pad=AUTO_PADS, storage_order=(0, 1))
def _max_pool(
    context: Context, x: Traced, *, storage_order: int = 0, **attributes: Any
) -> Traced | tuple[Traced, ...]:
    axes, image = _axes(x, **attributes), as_image(x if is_float(x.dtype) else x.astype(np.float32))
    if (empty := _empty_result(context, x, axes)) is not None:
        return empty, empty.astype(np.int64)
    if context.outputs > 1:
        return tuple(
            like_input(result, x) for result in _maxima_and_indices(context, image, axes, bool(storage_order))
        )
    if not _is_dilated(axes):
        windows = tuple(axis.window for axis in axes)
        if pools_as_bytes(x, windows):
            return apply(BYTE_MAX_POOL, x, options=BytePoolOptions(windows))
        return like_input(_by_kernel(MAX_POOLS, image, windows), x)
    for axis in axes:
        image = reduce(np.maximum, axis.taps(image, -np.inf))
    return like_input(image, x)


def _counts(context: Context, axis: _SpatialAxis, dtype: np.dtype, include_pad: bool) -> Traced:
    """Count the values that each window along the axis averages."""
    window = axis.window
    if include_pad:
        window = window._replace(length=window.length + window.padding + window.padding_after, padding=0)
    return axis._replace(number=0, window=window).sums(context.full([window.length], np.ones((), dtype)))


def _padded_to_window(window: PoolAxis) -> PoolAxis:
    """Before opset 19, ONNX Runtime divides by the size of a window that is longer than its padded axis."""
    missing = window.size - window.length - window.padding
    return window._replace(padding_after=max(window.padding_after, missing))


@translates("AveragePool", attributes=_WINDOW, auto_pad=AUTO_PADS)
def _average_pool(context: Context, x: Traced, *, count_include_pad: int = 0, **attributes: Any) -> Traced:
    axes, image, include_pad = _axes(x, **attributes), as_image(x), bool(count_include_pad)
    if (empty := _empty_result(context, x, axes)) is not None:
        return empty
    if not _is_dilated(axes):
        windows = [axis.window for axis in axes]
        if include_pad and context.opset < 19 and not attributes.get("ceil_mode"):
            windows = list(map(_padded_to_window, windows))
        return like_input(_by_kernel(AVG_POOLS, image, windows, count_include_pad=include_pad), x)
    for axis in axes:
        counts = np.maximum(_counts(context, axis, x.dtype, include_pad), 1)
        image = axis.sums(image) / along(counts, axis.number, image.ndim)
    return like_input(image, x)


def _is_positive(p: int) -> bool:
    return p > 0


@translates("LpPool", attributes=_WINDOW, auto_pad=AUTO_PADS, p=_is_positive)
def _lp_pool(context: Context, x: Traced, *, p: int = 2, **attributes: Any) -> Traced:
    axes, powers = _axes(x, **attributes), abs(as_image(x)) ** p
    if (empty := _empty_result(context, x, axes)) is not None:
        return empty
    for axis in axes:
        powers = axis.sums(powers)
    return like_input(powers ** (1 / p), x)


@translates("MaxUnpool")
def _max_unpool(
    context: Context,
    x: Traced,
    indices: Traced,
    output_shape: Traced | None = None,
    *,
    kernel_shape: Numbers,
    pads: Numbers = None,
    strides: Numbers = None,
) -> Traced:
    require(indices.shape == x.shape, f"the indices must have shape {x.shape}, not {indices.shape}")
    sizes, strides = per_axis(x, "kernel_shape", kernel_shape, 1), per_axis(x, "strides", strides, 1)
    axes = zip(as_image(x).shape[2:], sizes, strides, paddings_of(x, sizes, strides, "NOTSET", pads))
    plane = [(length - 1) * stride + size - sum(padding) for length, size, stride, padding in axes]
    shape = listed(output_shape) or [*x.shape[:2], *plane[2 - x.ndim :]]
    require(all(length >= 0 for length in shape), f"the output cannot have shape {shape}")
    zeros, column = context.zeros([1, math.prod(shape), 1], x.dtype), (1, x.size, 1)
    return scattered(context, zeros, indices.reshape(column), x.reshape(column), wraps=False).reshape(shape)


def _spatial(x: Traced) -> tuple[int, ...]:
    return tuple(range(2, x.ndim))


translates("GlobalAveragePool")(lambda _, x: mean(x, _spatial(x), True))
translates("GlobalMaxPool")(lambda _, x: x.max(_spatial(x), keepdims=True))
translates("GlobalLpPool", p=_is_positive)(
    lambda _, x, *, p=2: (abs(x) ** p).sum(_spatial(x), keepdims=True) ** (1 / p)
)
