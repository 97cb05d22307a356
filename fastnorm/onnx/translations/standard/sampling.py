"""Operators that read images at places which they are given."""

import math
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.standard.gathers import check_indices
from fastnorm.onnx.translations.standard.scatters import window_starts
from fastnorm.onnx.translations.table import Context, listed, require, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.options import RoiAlignOptions, RoiPoolOptions, SampleOptions
from fastnorm.operators.sampling import ROI_ALIGN, ROI_POOL, SAMPLE, sampled

_MODES = {
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
    "nearest": "nearest",
}


def _channels_last(x: Any) -> Any:
    require(is_float(x.dtype), f"an image of {x.dtype} is not supported")
    require(x.ndim > 2 and 0 not in x.shape[2:], f"shape {x.shape} is not that of images with pixels")
    require(x.ndim <= 6, f"sampling along {x.ndim - 2} axes is not supported")
    return np.moveaxis(widened(x), 1, -1)


@translates("GridSample", mode=_MODES, padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    _: Context,
    x: Tracer,
    grid: Tracer,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Any:
    images, rank = _channels_last(x), x.ndim - 2
    require(
        grid.ndim == x.ndim and same(grid.shape[0], x.shape[0]) and same(grid.shape[-1], rank),
        f"a grid of shape {grid.shape} does not fit shape {x.shape}",
    )
    return sampled(images, grid, _MODES[mode], padding_mode, bool(align_corners))


@translates("AffineGrid")
def _affine_grid(context: Context, theta: Tracer, size: Tracer, *, align_corners: int = 0) -> Any:
    lengths, theta = listed(size)[2:], widened(theta)
    rank = len(lengths)
    require(theta.shape[1:] == (rank, rank + 1), f"theta of shape {theta.shape} does not fit {rank} axes")
    # Planes of each coordinate are quicker to make, and to sample by, than pairs.
    columns = theta.reshape(*theta.shape, *[1] * rank)
    total = columns[:, :, rank]
    for axis, count in enumerate(lengths):
        steps, length = (one.astype(theta.dtype) for one in (context.arange(count), context.number(count)))
        if align_corners:  # the standard leaves a lone pixel open, and ONNX Runtime puts it at 1
            line = np.where(length > 1, 2 * steps / (length - 1) - 1, 1)
        else:
            line = (2 * steps + 1) / length - 1
        total = total + columns[:, :, rank - 1 - axis] * line.reshape(count, *[1] * (rank - 1 - axis))
    return np.moveaxis(total, 1, -1)


@translates(
    "RoiAlign",
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
    mode=("avg", "max"),
    sampling_ratio=range(257),
)
def _roi_align(
    context: Context,
    x: Tracer,
    boxes: Tracer,
    numbers: Tracer,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Any:
    check_indices(numbers)
    require(
        x.ndim == 4
        and numbers.ndim == 1
        and boxes.shape == (numbers.size, 4)
        and (x.shape[0] or not numbers.size),
        f"boxes of shape {boxes.shape} and indices of {numbers.shape} do not fit images of {x.shape}",
    )
    require(min(output_height, output_width) > 0, "the output's height and width must be positive")
    found = apply(
        ROI_ALIGN,
        _channels_last(x),
        boxes,
        numbers,
        options=RoiAlignOptions(
            bins=(output_height, output_width),
            samples=sampling_ratio,
            half_pixel=context.opset >= 16 and coordinate_transformation_mode == "half_pixel",
            largest=mode == "max",
            scale=spatial_scale,
        ),
    )
    return np.moveaxis(found, -1, 1)


@translates("MaxRoiPool", pooled_shape=lambda shape: np.shape(shape) == (2,) and min(shape) > 0)
def _max_roi_pool(
    _: Context, x: Tracer, boxes: Tracer, *, pooled_shape: Any, spatial_scale: float = 1.0
) -> Any:
    require(x.ndim == 4 and boxes.shape[1:] == (5,), f"boxes of shape {boxes.shape} do not fit {x.shape}")
    return apply(ROI_POOL, x, boxes, options=RoiPoolOptions(tuple(pooled_shape), spatial_scale))


@translates("DeformConv")
def _deform_conv(
    context: Context,
    x: Any,
    weight: Any,
    offsets: Any,
    bias: Any = None,
    mask: Any = None,
    *,
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    offset_group: int = 1,
    pads: Any = None,
    strides: Any = None,
) -> Any:
    (batch, channels, *image), (filters, depth, *kernel) = x.shape, weight.shape
    starts, rank, taps = (
        window_starts(context, image, kernel, dilations, pads, strides),
        len(image),
        math.prod(kernel),
    )
    size, sets = [one.shape[-rank + axis] for axis, one in enumerate(starts)], batch * offset_group
    require(
        same(depth * group, channels) and not (filters % group or channels % offset_group),
        f"filters of shape {weight.shape} in {group} groups do not fit shape {x.shape}",
    )
    expected, points = (batch, offset_group * taps * rank, *size), math.prod(size)
    require(offsets.shape == expected, f"the offsets must have shape {expected}, not {offsets.shape}")
    images = _channels_last(x.reshape(sets, channels // offset_group, *image))
    starts = [np.broadcast_to(one - pad, (*kernel, *size)) for one, pad in zip(starts, pads or [0] * rank)]
    usual = np.stack(starts, rank).astype(images.dtype).reshape(taps, rank, points)
    places = offsets.astype(images.dtype, copy=False).reshape(sets, taps, rank, points) + usual
    patches = apply(
        SAMPLE,
        images,
        np.moveaxis(places, 3, 1).reshape(sets, points * taps, rank),
        options=SampleOptions(in_pixels=True),
    )
    patches = patches.reshape(batch, offset_group, points, taps, images.shape[-1])
    if mask is not None:
        patches = patches * mask.reshape(batch, offset_group, taps, points).mT[..., None]
    patches = np.moveaxis(patches, 1, 3).reshape(batch, points, taps, group, depth)
    rows = np.moveaxis(patches, 3, 1).reshape(batch, group, points, taps * depth)
    columns = widened(weight).reshape(group, filters // group, depth, taps).transpose(0, 3, 2, 1)
    columns = columns.reshape(group, taps * depth, filters // group)
    found = (rows @ (columns if group > 1 else columns[0])).mT.reshape(batch, filters, *size)
    return found if bias is None else found + bias.reshape(filters, *[1] * rank)
