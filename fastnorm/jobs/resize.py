"""Bilinear and nearest resize."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    FLOAT64,
    LARGEST_EXTENT,
    Pair,
    Shape,
    choice,
    finite_number,
    flag,
    pair,
    two_values,
)
from fastnorm.arrays.lengths import is_free
from fastnorm.jobs.images import (
    Destination,
    Image,
    caller_axes,
    gradient_images,
    has_channels_last,
    image,
    kernel_axes,
    kernel_shape,
)
from fastnorm.jobs.machine import run_program
from fastnorm.jobs.queue import NOW, Array, Epilogue, Queue
from fastnorm.runtime.isa import kernels

Scale = float | tuple[float, float]
# With more outputs than this to an input, a gradient is summed in float64.
_LONGEST_NARROW_SUM = 32


class Stretch(NamedTuple):
    """How one axis is resized. Its lengths may be free, so sources.pxd works out the step.

    Output i lies at the source coordinate ``(i + offset) / scale - offset + shift``.
    """

    length: int
    size: int
    scale: float | None = None  # None for size / length
    offset: float = 0.0
    shift: float = 0.0
    rounding: str | None = None  # of the coordinate, for nearest: a key of ROUNDINGS
    corners: bool = False  # the scale is (size - 1) / (length - 1)
    # ONNX divides by the scale, and leaves an axis alone if that is 1. PyTorch multiplies by the
    # reciprocal, and leaves an axis alone if its length stays.
    divides: bool = False
    symmetric: bool = False  # the shift is what centres the result
    lone_is_first: bool = False  # a lone output lies at the coordinate 0

    def arguments(self) -> tuple[tuple[int, ...], tuple[float, ...]]:
        """The kernels' numbers and reals."""
        length, size, scale, offset, shift, rounding, corners, divides, symmetric, lone_is_first = self
        rounds_up, nudge = ROUNDINGS[rounding or "floor"]
        numbers = length, size, divides, corners, symmetric, lone_is_first, rounding is not None, rounds_up
        return numbers, (scale or 0.0, offset, shift, nudge)


# Whether the coordinate is rounded up, and what is added to it first.
ROUNDINGS = {
    "floor": (False, 0.0),
    "ceil": (True, 0.0),
    "round_prefer_floor": (True, -0.5),
    "round_prefer_ceil": (False, 0.5),
}


class Sources(NamedTuple):
    """For each output along an axis, the two inputs that it lies between, and the second's weight."""

    before: np.ndarray
    after: np.ndarray
    fraction: np.ndarray | None


def _scales(function: str, scale: Scale) -> list[float]:
    scales = [finite_number(function, "scale", one) for one in two_values(function, "scale", scale)]
    if not 0 < min(scales) <= max(scales) <= LARGEST_EXTENT:
        raise ValueError(f"{function}: scale must be positive and at most {LARGEST_EXTENT}, not {scale}")
    return scales


def _scaled_length(length: int, scale: float) -> int:
    if is_free(length) and (ratio := scale.as_integer_ratio())[0] < 1 << 22:
        # The product of the floats is exact.
        return length * ratio[0] // ratio[1]
    return math.floor(length * scale)


def stretches(
    function: str, plane: Shape, size: int | Pair | None, scale: Scale | None, mode: str, align_corners: bool
) -> list[Stretch]:
    nearest = choice(function, "mode", mode, ("bilinear", "nearest"))
    if flag(function, "align_corners", align_corners) and nearest:
        raise ValueError(f"{function}: align_corners needs mode 'bilinear', not 'nearest'")
    if (size is None) == (scale is None):
        raise ValueError(
            f"{function}: give either size or scale, not {'neither' if size is None else 'both'}"
        )
    if 0 in plane:
        raise ValueError(f"{function}: x must have at least one row and one column, not {plane}")
    scales: Sequence[float | None] = None, None
    if scale is None:
        sizes = pair(function, "size", size, 1)
    else:
        scales = given = _scales(function, scale)
        sizes = pair(function, "size * scale", list(map(_scaled_length, plane, given)), 1)
    offset, rounding = 0.0 if nearest or align_corners else 0.5, "floor" if nearest else None
    return [Stretch(*axis, offset, 0.0, rounding, bool(align_corners)) for axis in zip(plane, sizes, scales)]


def sources(stretch: Stretch, dtype: np.dtype) -> Sources:
    """The kernel's own table. `dtype` is float32 or float64."""
    before, after = np.empty((2, stretch.size), np.intp)
    found = Sources(before, after, None if stretch.rounding else np.empty(stretch.size, dtype))
    NOW.launch(kernels[np.dtype(dtype)].resize_sources, found, *stretch.arguments())
    return found


def resize(
    x: ArrayLike,
    size: int | Pair | None = None,
    *,
    scale: Scale | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    channel_axis: int = 1,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Resize a batch of images to `size` (height, width), or by `scale`, as PyTorch's ``interpolate`` does.

    `mode` is ``"bilinear"`` or ``"nearest"``. There is no antialiasing.

    Examples
    --------
    >>> fn.resize(np.float32([[[[0, 4]]]]), (1, 5), align_corners=True)
    array([[[[0., 1., 2., 3., 4.]]]], dtype=float32)
    """
    source = image(NOW, "resize", x, has_channels_last("resize", channel_axis))
    return stretched(
        NOW, source, stretches("resize", source.array.shape[2:], size, scale, mode, align_corners), out
    )


def resize_options(shape: Shape, channel_axis: int, **how: Any) -> dict[str, Any]:
    """The operator's, from the function's."""
    nhwc = has_channels_last("resize", channel_axis)
    return {"axes": tuple(stretches("resize", kernel_shape("resize", shape, nhwc)[2:], **how)), "nhwc": nhwc}


def _arguments(axes: Sequence[Stretch], planar: bool) -> tuple[tuple[int, ...], tuple[float, ...]]:
    down, across = axes[0].arguments(), axes[1].arguments()
    return (*down[0], *across[0], planar), down[1] + across[1]


def stretched(
    queue: Queue, source: Image, axes: Sequence[Stretch], out: Array | None, epilogue: Epilogue | None = None
) -> Array:
    x, (down, across) = source.array, axes
    to = Destination(queue, "resize", source, (*x.shape[:2], down.size, across.size), out)
    if not x.size:
        return to.result()
    kernel, (numbers, reals) = kernels[x.dtype].resize, _arguments(axes, to.planar)
    followed = [to.array, *(kernel_axes(one, source.nhwc) for one in epilogue.operands)] if epilogue else []
    # A row of one plane is too short to start a program for.
    if epilogue and not to.planar:
        queue.launch(kernel, (x, to.array, *followed), numbers, reals, epilogue.program)
    else:
        queue.launch(kernel, (x, to.array), numbers, reals)
        if epilogue:
            run_program(queue, epilogue.program, followed)
    return to.result()


def _nearest_gradient(grad: np.ndarray, axes: Sequence[Stretch], dx: np.ndarray) -> None:
    """Not by the float64 kernel, which may round a coordinate to another input than the forward pass did."""
    (rows, row_starts), (columns, column_starts) = (
        np.unique(sources(axis, COMPUTE_TYPES[grad.dtype]).before, return_index=True) for axis in axes
    )
    for row, band in zip(rows, np.split(grad, row_starts[1:], 2)):
        dx[:, :, row, columns] = np.add.reduceat(band.sum(2, FLOAT64), column_starts, 2)


def resize_gradient(grad: Image, axes: Sequence[Stretch]) -> np.ndarray:
    shape = (*grad.array.shape[:2], *(axis.length for axis in axes))
    is_long = math.prod(max(1, axis.size / axis.length) for axis in axes) > _LONGEST_NARROW_SUM
    nearest = all(axis.rounding for axis in axes)
    array = grad.array.astype(FLOAT64, copy=False) if is_long and not nearest else grad.array
    wide, dx = gradient_images(array, shape, grad.planar)
    if dx.size and is_long and nearest:
        _nearest_gradient(wide, axes, dx)
    elif dx.size:
        NOW.launch(kernels[dx.dtype].resize_backward, (dx, wide), *_arguments(axes, grad.planar))
    return caller_axes(dx, grad.nhwc)
