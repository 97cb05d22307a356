"""These operators sample images at given coordinates."""

import math

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.gathers import check_indices
from fastnorm.onnx.translations.standard.scatters import window_starts
from fastnorm.onnx.translations.table import Context, along, listed, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import RoiAlignOptions, RoiPoolOptions, SampleOptions
from fastnorm.operators.sampling import ROI_ALIGN, ROI_POOL, SAMPLE, sampled

_MODES = {
    "linear": "linear",
    "bilinear": "linear",
    "cubic": "cubic",
    "bicubic": "cubic",
    "nearest": "nearest",
}


def _channels_last(x: Traced) -> Traced:
    require(is_float(x.dtype), f"an image of {x.dtype} is not supported")
    require(x.ndim > 2 and 0 not in x.shape[2:], f"shape {x.shape} is not that of images with pixels")
    require(x.ndim <= 6, f"sampling along {x.ndim - 2} axes is not supported")
    return np.moveaxis(widened(x), 1, -1)


@translates("GridSample", mode=_MODES, padding_mode=("zeros", "border", "reflection"))
def _grid_sample(
    _: Context,
    x: Traced,
    grid: Traced,
    *,
    align_corners: int = 0,
    mode: str = "linear",
    padding_mode: str = "zeros",
) -> Traced:
    images, rank = _channels_last(x), x.ndim - 2
    require(
        grid.ndim == x.ndim and same(grid.shape[0], x.shape[0]) and same(grid.shape[-1], rank),
        f"a grid of shape {grid.shape} does not fit shape {x.shape}",
    )
    return sampled(images, grid, _MODES[mode], padding_mode, bool(align_corners))


@translates("AffineGrid")
def _affine_grid(context: Context, theta: Traced, size: Traced, *, align_corners: int = 0) -> Traced:
    lengths, theta = listed(size)[2:], widened(theta)
    rank = len(lengths)
    require(theta.shape[1:] == (rank, rank + 1), f"theta of shape {theta.shape} does not fit {rank} axes")
    # Planes of each coordinate are quicker to make, and to sample by, than pairs.
    columns = theta.reshape(*theta.shape, *[1] * rank)
    total = columns[:, :, rank]
    for axis, count in enumerate(lengths):
        steps, length = (
            integers.astype(theta.dtype) for integers in (context.arange(count), context.number(count))
        )
        if align_corners:  # the standard leaves a lone pixel open, and ONNX Runtime puts it at 1
            line = np.where(length > 1, 2 * steps / (length - 1) - 1, 1)
        else:
            line = (2 * steps + 1) / length - 1
        total = total + columns[:, :, rank - 1 - axis] * along(line, axis, rank)
    return np.moveaxis(total, 1, -1)


@translates(
    "RoiAlign",
    coordinate_transformation_mode=("half_pixel", "output_half_pixel"),
    mode=("avg", "max"),
    sampling_ratio=range(257),
)
def _roi_align(
    context: Context,
    x: Traced,
    boxes: Traced,
    batch_indices: Traced,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Traced:
    check_indices(batch_indices)
    require(
        x.ndim == 4
        and batch_indices.ndim == 1
        and boxes.shape == (batch_indices.size, 4)
        and (x.shape[0] or not batch_indices.size),
        f"boxes of shape {boxes.shape} and indices of {batch_indices.shape} do not fit images of {x.shape}",
    )
    require(min(output_height, output_width) > 0, "the output's height and width must be positive")
    found = apply(
        ROI_ALIGN,
        _channels_last(x),
        boxes,
        batch_indices,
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
    _: Context, x: Traced, boxes: Traced, *, pooled_shape: list[int], spatial_scale: float = 1.0
) -> Traced:
    require(x.ndim == 4 and boxes.shape[1:] == (5,), f"boxes of shape {boxes.shape} do not fit {x.shape}")
    height, width = pooled_shape
    return apply(ROI_POOL, x, boxes, options=RoiPoolOptions((height, width), spatial_scale))


@translates("DeformConv")
def _deform_conv(
    context: Context,
    x: Traced,
    weight: Traced,
    offsets: Traced,
    bias: Traced | None = None,
    mask: Traced | None = None,
    *,
    dilations: list[int] | None = None,
    group: int = 1,
    kernel_shape: list[int] | None = None,
    offset_group: int = 1,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Traced:
    (batch, channels, *image), (filters, depth, *kernel) = x.shape, weight.shape
    starts, rank, taps = (
        window_starts(context, image, kernel, dilations, pads, strides),
        len(image),
        math.prod(kernel),
    )
    size, sets = [start.shape[-rank + axis] for axis, start in enumerate(starts)], batch * offset_group
    require(
        same(depth * group, channels) and not (filters % group or channels % offset_group),
        f"filters of shape {weight.shape} in {group} groups do not fit shape {x.shape}",
    )
    expected, points = (batch, offset_group * taps * rank, *size), math.prod(size)
    require(offsets.shape == expected, f"the offsets must have shape {expected}, not {offsets.shape}")
    images = _channels_last(x.reshape(sets, channels // offset_group, *image))
    starts = [
        np.broadcast_to(start - pad, (*kernel, *size)) for start, pad in zip(starts, pads or [0] * rank)
    ]
    usual = np.stack(starts, rank).astype(images.dtype).reshape(taps, rank, points)
    coordinates = offsets.astype(images.dtype, copy=False).reshape(sets, taps, rank, points) + usual
    patches = apply(
        SAMPLE,
        images,
        np.moveaxis(coordinates, 3, 1).reshape(sets, points * taps, rank),
        options=SampleOptions(in_pixels=True),
    )
    patches = patches.reshape(batch, offset_group, points, taps, images.shape[-1])
    if mask is not None:
        patches = patches * mask.reshape(batch, offset_group, taps, points).mT[..., None]
    patches = np.moveaxis(patches, 1, 3).reshape(batch, points, taps, group, depth)
    rows = np.moveaxis(patches, 3, 1).reshape(batch, group, points, taps * depth)
    grouped = widened(weight).reshape(group, filters // group, depth, taps).transpose(0, 3, 2, 1)
    columns = grouped.reshape(group, taps * depth, filters // group)
    found = (rows @ (columns if group > 1 else columns[0])).mT.reshape(batch, filters, *size)
    return found if bias is None else found + bias.reshape(filters, *[1] * rank)
