"""How a resize moves along each axis, and by what filter."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastnorm.arrays.arguments import (
    LARGEST_EXTENT,
    Shape,
    choice,
    finite_number,
    flag,
    integer,
    is_sequence,
    remembering,
)
from fastnorm.arrays.lengths import is_free
from fastnorm.executor.signatures.resize import CoordinateRule
from fastnorm.executor.signatures.resize import Filter as Filter

Size = int | Sequence[int]
Scale = float | Sequence[float]
# The numbers of spatial axes that each mode takes.
MODE_RANKS = {"bilinear": (2,), "nearest": (2, 1, 3), "linear": (1,), "trilinear": (3,), "bicubic": (2,)}
_MODES = tuple(MODE_RANKS)
_COUNTS = "one number", "one number or two", "one number or three"
# PyTorch has a second nearest kernel, for images whose new height and width add up to at most the first
# number, and for channels-last arrays with more channels than the second.
_SMALL_IMAGE, _FEW_CHANNELS = 128, 3


class ResizeAxis(NamedTuple):
    """How one axis is resized. Its lengths may be free, so coordinates.pxd works out the step.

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

    def rule(self) -> CoordinateRule:
        rounds_up, nudge = ROUNDINGS[self.rounding or "floor"]
        length, size, scale, offset, shift, rounding, corners, divides, symmetric, lone_is_first = self
        flags = corners, divides, symmetric, lone_is_first, rounding is not None, rounds_up
        return CoordinateRule(length, size, scale or 0.0, offset, shift, *flags, nudge)


# A tie that float32 has missed by up to a millionth is still a tie, as in ONNX Runtime.
_HALF = 0.5 + 15 * 2.0**-24
# Whether the coordinate is rounded up, and what is added to it first.
ROUNDINGS = {
    "floor": (False, 0.0),
    "ceil": (True, 0.0),
    "round_prefer_floor": (True, -_HALF),
    "round_prefer_ceil": (False, _HALF),
}


LINEAR = Filter()
_ANTIALIASED_LINEAR = Filter(1, True, True)


def usual_filter(mode: str, antialias: bool) -> Filter:
    """Returns PyTorch's filter, which with antialiasing is Pillow's."""
    if mode == "bicubic":
        return Filter(2, antialias, antialias, -0.5 if antialias else -0.75)
    if mode == "lanczos":
        return Filter(3, antialias, antialias)
    return _ANTIALIASED_LINEAR if antialias else LINEAR


def _for_each_axis(function: str, name: str, value: object, rank: int) -> list[object]:
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ValueError(f"{function}: {name} must be {_COUNTS[rank - 1]}, not {value!r}")
    return list(value)


@remembering
def _scales(function: str, scale: Scale, rank: int) -> tuple[float, ...]:
    scales = [
        finite_number(function, "scale", number) for number in _for_each_axis(function, "scale", scale, rank)
    ]
    if not 0 < min(scales) <= max(scales) <= LARGEST_EXTENT:
        raise ValueError(f"{function}: scale must be positive and at most {LARGEST_EXTENT}, not {scale}")
    return tuple(scales)


def _scaled_length(length: int, scale: float) -> int:
    if is_free(length) and (ratio := scale.as_integer_ratio())[0] < 1 << 22:
        # The product of the floats is exact.
        return length * ratio[0] // ratio[1]
    return math.floor(length * scale)


def ranks_of(function: str, mode: str) -> Shape:
    choice(function, "mode", mode, _MODES)
    return MODE_RANKS[mode]


def _nearest(
    plane: Shape, sizes: Sequence[int], scales: Sequence[float | None], depth: int
) -> list[ResizeAxis]:
    """Where a scale such as 1.2 or 2.2 keeps or doubles a length, PyTorch's second kernel ignores it."""
    axes = []
    for length, size, scale in zip(plane, sizes, scales):
        axis = ResizeAxis(length, size, scale, rounding="floor")
        if scale and 1 < scale < 3 and scale != 2 and size == int(scale) * length:
            is_small = len(plane) == 2 and sum(sizes) <= _SMALL_IMAGE
            if is_small or (len(plane) > 1 and depth > _FEW_CHANNELS):
                axis = axis._replace(scale=None)
            else:
                axis = axis._replace(divides=scale < 2)
        axes.append(axis)
    return axes


def resize_axes(
    function: str,
    plane: Shape,
    size: Size | None,
    scale: Scale | None,
    mode: str,
    align_corners: bool,
    antialias: bool = False,
    depth: int = 1,
) -> list[ResizeAxis]:
    """`depth` is the number of channels if they come last, and otherwise 1."""
    nearest, corners = mode == "nearest", flag(function, "align_corners", align_corners)
    if nearest and (corners or antialias):
        name = "align_corners" if corners else "antialias"
        raise ValueError(f"{function}: {name} needs a mode such as 'bilinear', not 'nearest'")
    if (size is None) == (scale is None):
        raise ValueError(
            f"{function}: give either size or scale, not {'neither' if size is None else 'both'}"
        )
    if 0 in plane:
        raise ValueError(f"{function}: x must have at least one row and one column, not {plane}")
    scales: Sequence[float | None] = (None,) * len(plane)
    if scale is None:
        sizes = [
            integer(function, "size", number, 1)
            for number in _for_each_axis(function, "size", size, len(plane))
        ]
    else:
        scales = given = _scales(function, scale, len(plane))
        sizes = [integer(function, "size * scale", number, 1) for number in map(_scaled_length, plane, given)]
    if nearest:
        return _nearest(plane, sizes, scales, depth)
    # PyTorch's antialiasing measures from the pixels' centres even with align_corners.
    offset = 0.0 if corners and not antialias else 0.5
    # Only its plain bicubic resamples an axis whose length stays under a scale such as 1.05.
    divides = mode == "bicubic" and not (antialias or corners)
    return [
        ResizeAxis(
            length,
            size,
            scale,
            offset,
            -0.5 * (corners and antialias and size == 1),
            corners=corners,
            divides=divides,
        )
        for length, size, scale in zip(plane, sizes, scales)
    ]
