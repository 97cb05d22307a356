"""Resize of a batch. Bilinear and nearest have a kernel of their own for images."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT64, Shape, flag
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.resize import BilinearCall, SignalGradientCall, SourcesCall
from fastnorm.launch.elementwise.copies import copy, dense
from fastnorm.launch.elementwise.machine import run_program
from fastnorm.launch.images import (
    Destination,
    Image,
    caller_axes,
    fitted,
    has_channels_last,
    image,
    image_order,
    kernel_axes,
    kernel_shape,
)
from fastnorm.launch.resize.axes import (
    LINEAR,
    Filter,
    ResizeAxis,
    Scale,
    Size,
    ranks_of,
    resize_axes,
    usual_filter,
)
from fastnorm.launch.resize.resampling import resample

# With more outputs than this to an input, a gradient is summed in float64.
_LONGEST_FLOAT32_SUM = 32
# More signals than this repay the tables of the filtered resize.
_MOST_LONE_SIGNALS = 12
_ONE_SLICE = ResizeAxis(1, 1, rounding="floor").rule()


class Sources(NamedTuple):
    """For each output along an axis, the two inputs that it lies between, and the second's weight."""

    before: np.ndarray
    after: np.ndarray
    fraction: np.ndarray | None


def sources(axis: ResizeAxis, dtype: np.dtype) -> Sources:
    """Returns the kernel's own table. `dtype` is float32 or float64."""
    before, after = np.empty((2, axis.size), np.intp)
    found = Sources(before, after, None if axis.rounding else np.empty(axis.size, dtype))
    NOW.launch(kernels.norms_and_images[np.dtype(dtype)].resize_sources, SourcesCall(*found, axis.rule()))
    return found


def resize_options(
    shape: Shape,
    size: Size | None,
    scale: Scale | None,
    mode: str,
    align_corners: bool,
    antialias: bool,
    channel_axis: int,
) -> dict[str, Any]:
    """Returns the operator's options for the public function's arguments."""
    ranks = ranks_of("resize", mode)
    ndim = len(shape) if len(shape) - 2 in ranks else ranks[0] + 2
    if len(shape) != ndim and len(shape) in (3, 4, 5):
        raise ValueError(
            f"resize: x must have {ndim} axes in mode {mode!r}, not shape {shape}; for that, "
            f"use mode {('linear', 'bilinear', 'trilinear')[len(shape) - 3]!r}"
        )
    nhwc, antialias = has_channels_last("resize", channel_axis, ndim), flag("resize", "antialias", antialias)
    plane = kernel_shape("resize", shape, nhwc, ndim)[2:]
    axes = resize_axes("resize", plane, size, scale, mode, align_corners, antialias, shape[-1] if nhwc else 1)
    return {"axes": tuple(axes), "nhwc": nhwc, "kind": usual_filter(mode, antialias)}


def has_own_kernel(axes: Sequence[ResizeAxis], kind: Filter) -> bool:
    return len(axes) == 2 and kind == LINEAR


def launch_resize(
    queue: Queue,
    x: Array,
    axes: Sequence[ResizeAxis],
    nhwc: bool,
    kind: Filter = LINEAR,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
) -> Array:
    source = image(queue, "resize", x, nhwc, 2 + len(axes))
    x = source.array
    destination = Destination(queue, "resize", source, (*x.shape[:2], *[axis.size for axis in axes]), out)
    if not x.size:
        return destination.result()
    result = destination.array
    operands = [kernel_axes(array, nhwc) for array in epilogue.operands] if epilogue else []
    if len(axes) == 1 and kind == LINEAR:  # signals are images of one row
        x, result, *operands = (array[:, :, None] for array in (x, result, *operands))
        axes = ResizeAxis(1, 1, rounding=axes[0].rounding), *axes
    if has_own_kernel(axes, kind) or (kind == LINEAR and all(axis.rounding for axis in axes)):
        slices = axes[0].rule() if len(axes) == 3 else _ONE_SLICE
        binder = kernels.norms_and_images[x.dtype].resize
        call = BilinearCall(x, result, slices, axes[-2].rule(), axes[-1].rule(), destination.planar)
        # A row of one plane is too short to start a program for.
        if epilogue and not destination.planar and len(axes) == 2:
            queue.launch(binder, call, epilogue.program, [result, *operands])
            return destination.result()
        queue.launch(binder, call)
    else:
        resample(queue, x, result, destination.planar, axes, kind)
    if epilogue:
        run_program(queue, epilogue.program, [result, *operands])
    return destination.result()


def resize_gradient(queue: Queue, grad: Image, axes: Sequence[ResizeAxis], kind: Filter) -> Array:
    array, planar = grad.array, grad.planar
    shape = (*array.shape[:2], *(axis.length for axis in axes))
    is_long = math.prod(max(1, axis.size / axis.length) for axis in axes) > _LONGEST_FLOAT32_SUM
    dtype = FLOAT64 if is_long else COMPUTE_TYPES[array.dtype]
    order = image_order(planar, len(shape))
    if len(axes) == 1 and kind == LINEAR and 0 < shape[0] * shape[1] <= _MOST_LONE_SIGNALS:
        dx = queue.empty(shape, dtype, order)
        copy(queue, dx, np.zeros((), dtype))
        call = SignalGradientCall(dx=dx, grad=fitted(queue, array, dtype, planar), axis=axes[0].rule())
        queue.launch(kernels.norms_and_images[dtype].signal_resize_gradient, call)
    else:
        dx = queue.empty(shape, FLOAT64 if is_long else array.dtype, order)
        if dx.size:
            resample(queue, array, dx, planar, axes, kind, backward=True)
    return caller_axes(dense(queue, dx, array.dtype, order), grad.nhwc)
