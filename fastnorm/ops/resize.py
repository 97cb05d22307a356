"""Bilinear and nearest resize."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.ops._arguments import (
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
from fastnorm.ops._images import Destination, has_channels_last, image
from fastnorm.runtime.isa import kernels

Scale = float | tuple[float, float]


class Stretch(NamedTuple):
    """How one axis is resized."""

    length: int
    size: int
    step: float  # between the source coordinates of neighbouring outputs
    rule: str  # "nearest", "corners" or "centres"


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
    rule = "nearest" if nearest else "corners" if align_corners else "centres"
    return [Stretch(a, b, 1.0 if a == b else step, rule) for a, b, step in zip(plane, sizes, steps)]


@lru_cache(64)
def sources(stretch: Stretch, dtype: np.dtype) -> Sources:
    position, last = np.arange(stretch.size), stretch.length - 1
    if stretch.rule == "nearest":
        # PyTorch's float32 product decides which side of a whole number a coordinate falls on.
        index = np.minimum((position.astype(np.float32) * np.float32(stretch.step)).astype(np.intp), last)
        return Sources(index, index, None)
    offset = 0.0 if stretch.rule == "corners" else 0.5
    coordinate = np.maximum((position + offset) * stretch.step - offset, 0)
    before = np.minimum(coordinate.astype(np.intp), last)
    return Sources(before, np.minimum(before + 1, last), (coordinate - before).astype(dtype))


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
    source = image("resize", x, has_channels_last("resize", channel_axis))
    x = source.array
    down, across = stretches("resize", x.shape[2:], size, scale, mode, align_corners)
    to = Destination("resize", source, (*x.shape[:2], down.size, across.size), out)
    if to.array.shape == x.shape:
        to.array[...] = x
    elif x.size:
        compute = COMPUTE_TYPES[x.dtype]
        kernels[x.dtype].resize(x, to.array, to.planar, sources(down, compute), sources(across, compute))
    return to.result()
