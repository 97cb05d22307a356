"""Bilinear and nearest resize."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import (
    COMPUTE_TYPES,
    LARGEST_EXTENT,
    Pair,
    Shape,
    choice,
    finite_number,
    flag,
    pair,
    two_values,
)
from fastnorm.jobs.images import Destination, Image, caller_axes, gradient_images, has_channels_last, image
from fastnorm.jobs.queue import NOW
from fastnorm.runtime.isa import kernels

Scale = float | tuple[float, float]


class Stretch(NamedTuple):
    """How one axis is resized."""

    length: int
    size: int
    # Output i lies at the source coordinate (i + offset) * step / divisor - offset + shift.
    step: float
    offset: float = 0.0
    shift: float = 0.0
    rounding: str | None = None  # of the coordinate, for nearest: a key of ROUNDINGS
    divisor: float = 1.0


ROUNDINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda coordinate: np.ceil(coordinate - 0.5),
    "round_prefer_ceil": lambda coordinate: np.floor(coordinate + 0.5),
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
    if scale is None:
        sizes = pair(function, "size", size, 1)
        steps = [length / new for length, new in zip(plane, sizes)]
    else:
        scales = _scales(function, scale)
        sizes = pair(function, "size * scale", [math.floor(a * b) for a, b in zip(plane, scales)], 1)
        steps = [1 / one for one in scales]
    if align_corners:
        steps = [(length - 1) / (new - 1) if new > 1 else 0 for length, new in zip(plane, sizes)]
    offset, rounding = 0.0 if nearest or align_corners else 0.5, "floor" if nearest else None
    return [
        Stretch(length, new, 1.0 if length == new else step, offset, rounding=rounding)
        for length, new, step in zip(plane, sizes, steps)
    ]


@lru_cache(64)
def sources(stretch: Stretch, dtype: np.dtype) -> Sources:
    length, size, step, offset, shift, rounding, divisor = stretch
    # As in PyTorch, a float32 product decides which side of a whole number a coordinate falls on.
    position: np.ndarray = np.arange(size, dtype=np.float32 if rounding else np.float64)
    coordinate = np.maximum((position + offset) * step / divisor - offset + shift, 0)
    if rounding:
        index = np.minimum(ROUNDINGS[rounding](coordinate).astype(np.intp), length - 1)
        return Sources(index, index, None)
    before = np.minimum(coordinate.astype(np.intp), length - 1)
    return Sources(before, np.minimum(before + 1, length - 1), (coordinate - before).astype(dtype))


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
        source, stretches("resize", source.array.shape[2:], size, scale, mode, align_corners), out
    )


def stretched(source: Image, axes: Sequence[Stretch], out: np.ndarray | None) -> np.ndarray:
    x, (down, across) = source.array, axes
    to = Destination(NOW, "resize", source, (*x.shape[:2], down.size, across.size), out)
    if to.array.shape == x.shape and down.step == down.divisor and across.step == across.divisor:
        to.array[...] = x
    elif x.size:
        compute = COMPUTE_TYPES[x.dtype]
        kernels[x.dtype].resize(x, to.array, to.planar, sources(down, compute), sources(across, compute))
    return to.result()


def resize_gradient(grad: Image, axes: Sequence[Stretch]) -> np.ndarray:
    shape = (*grad.array.shape[:2], *(axis.length for axis in axes))
    wide, dx = gradient_images(grad.array, shape, grad.planar)
    if dx.size:
        kernels[dx.dtype].resize_backward(wide, dx, grad.planar, *(sources(axis, dx.dtype) for axis in axes))
    return caller_axes(dx, grad.nhwc)
