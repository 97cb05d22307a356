"""How Winograd's method along one axis splits a window, and when it pays. Costs count multiply-adds."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from fastnorm.arrays.arguments import Shape
from fastnorm.executor.signatures.base import POINT, Window
from fastnorm.executor.signatures.convolution import Windows
from fastnorm.executor.signatures.winograd import Parts
from fastnorm.launch.conv.geometry import Geometry, in_vectors
from fastnorm.launch.conv.winograd_costs import (
    FETCH_COST,
    FILTER_TRANSFORM_COST,
    LARGE_FETCH_COST,
    LARGE_FILTERS,
    MOST_CHANNELS,
    SURVEY_COST,
)

# For the taps of a part, the counts of points that the kernel has. More points save more, and round more.
POINTS = {2: (6, 8), 3: (6, 8), 4: (8,), 5: (8, 10), 6: (10,), 7: (10,)}
_MOST_PARTS = 24
# A signal with fewer channels is likely a raw one under a filter bank, whose faint bands need plain sums.
_FEWEST_SIGNAL_CHANNELS = 16
# The costs of copying and measuring an input, and of one value's way through a transform.
_READ_COST, _TRANSFORM_COST = 5, 7
# A gradient's transformed values pass through memory, which makes them so many times dearer.
_GRADIENT_TRANSFORMS = 3
# The transformed filters may take this many times the weights' memory.
_MOST_GROWTH = 3.9
# What large filters must gain for each further copy of the weights that they take.
_MEMORY_HANDICAP = 0.03
# The method must cost at most this share of the direct sum, to be worth the memory and the rounding.
_WORTHWHILE = 0.9
# Filters of so many weights do not stay in any cache through a model's run.
_LARGE_WEIGHTS = 3 * LARGE_FILTERS
# A model keeps the transforms of so many weights only for so many tiles. Fewer gain little for the memory.
_HUGE_WEIGHTS, _TILES_FOR_HUGE = 1 << 20, 256
# The lengths at which a signal of free length is priced.
_SIGNAL_LENGTHS = 16, 24, 32, 48, 64, 96, 128, 192, 256
LONG_SIGNAL = _SIGNAL_LENGTHS[-1]


class Sheets(NamedTuple):
    """A convolution as winograd_1d_blocks.pxd folds it. The height and the width are the result's."""

    number: int
    height: int
    width: int
    down: Window  # the transformed axis
    across: Window
    channels: int  # those of all the layers of a volume
    outputs: int
    pixels: int  # those of the result, which may not fill a signal's last row

    def tiles(self, parts: Parts) -> int:
        return self.number * -(-self.height // parts.tile) * self.width

    def terms(self, parts: Parts) -> int:
        """Count the terms of the products at all the points."""
        return parts.planes * self.across.size * self.channels


def unpadded_windows(geometry: Geometry) -> Windows:
    """No cost or filter depends on the padding, which may be a free length that no cache should hold."""
    return Windows(*(Window(size, stride, dilation, 0) for size, stride, dilation, _ in geometry.as_volume()))


def can_transform(geometry: Geometry) -> bool:
    """Whether the kernel has these windows. It transforms the rows of an image, or else each row's pixels."""
    (deep, down, across), below = geometry.as_volume(), geometry.padding_after[-2]
    if not geometry.is_one_row:
        window, suits = down, down.dilation == 1
    else:
        is_plain = down.stride == 1 and down.padding == below == 0 and 1 in (across.stride, across.dilation)
        window, suits = across, is_plain and geometry.channels >= _FEWEST_SIGNAL_CHANNELS
    is_small = geometry.channels * deep.size * down.size * across.size <= 4 * MOST_CHANNELS
    return suits and is_small and window.size > window.stride and geometry.groups == 1


def may_read_only_padding(geometry: Geometry) -> bool:
    """Such an output would get its neighbours' rounding in place of an exact zero.

    Ask this last, since a free padding takes a guard.
    """
    axis = -1 if geometry.is_one_row else -2
    size, _, dilation, before = geometry.windows[axis]
    return any(side > (size - 1) * dilation for side in (before, geometry.padding_after[axis]))


def sheets_of(geometry: Geometry, shape: Shape) -> Sheets:
    """`shape` is the result's."""
    (batch, outputs, *planes, height, width), (deep, down, across) = shape, unpadded_windows(geometry)
    count, channels = batch * math.prod(planes), geometry.channels * deep.size
    pixels, fold = count * height * width, across.dilation
    if not geometry.is_one_row:
        return Sheets(count, height, width, down, across, channels, outputs, pixels)
    return Sheets(count * height, -(-width // fold), fold, across, POINT, channels, outputs, pixels)


def splittings(window: Window) -> Iterator[Parts]:
    """Yield the ways to cut each phase of the stride into parts, whose sizes differ by one tap at most."""
    size, stride = window[:2]
    for each in range(1, min(size // stride, _MOST_PARTS // stride) + 1):
        taps, sizes = -(-size // (stride * each)), {}
        for phase in range(stride):
            length = len(range(phase, size, stride))
            for part in range(each):
                first = length * part // each
                sizes[phase + first * stride] = length * (part + 1) // each - first
        firsts = tuple(sorted(sizes, key=sizes.__getitem__, reverse=True))
        for points in POINTS.get(taps, ()):
            yield Parts(points, points - taps + 1, list(sizes.values()).count(taps), firsts)


def _cost(sheets: Sheets, parts: Parts, in_plan: bool, packs_every_time: bool, is_gradient: bool) -> float:
    (_, _, _, down, across, channels, outputs, pixels), tiles = sheets, sheets.tiles(parts)
    terms, depth, columns = sheets.terms(parts), channels * down.size * across.size, in_vectors(outputs)
    is_huge = in_plan and depth * outputs >= _HUGE_WEIGHTS
    if terms > _MOST_GROWTH * depth or (is_huge and tiles < _TILES_FOR_HUGE):
        return math.inf
    is_large = in_plan and depth * outputs >= _LARGE_WEIGHTS
    fetch = LARGE_FETCH_COST if is_large else FETCH_COST
    read = across.stride * (1 + (across.size - 1) * across.dilation / (across.stride * min(sheets.width, 48)))
    inputs = _READ_COST * parts.tile * down.stride * in_vectors(channels)
    inputs += _TRANSFORM_COST * parts.points * len(parts.firsts) * channels
    transforms = tiles * (read * inputs + _TRANSFORM_COST * parts.points * columns)
    cost = terms * columns * max(tiles, fetch) + transforms * (_GRADIENT_TRANSFORMS if is_gradient else 1)
    cost += packs_every_time * columns * (FILTER_TRANSFORM_COST * terms + SURVEY_COST * depth)
    cost *= 1 + is_large * _MEMORY_HANDICAP * terms / depth
    return cost / (_WORTHWHILE * depth * columns * max(pixels, FETCH_COST))


@lru_cache(256)
def choose_parts(
    sheets: Sheets, in_plan: bool, packs_every_time: bool, is_gradient: bool = False
) -> tuple[float, Parts | None]:
    """Return the cheapest way to split the window, after its cost as a share of the direct sum's."""
    priced = (
        (_cost(sheets, parts, in_plan, packs_every_time, is_gradient), parts)
        for parts in splittings(sheets.down)
    )
    return min(priced, default=(math.inf, None))


def shortest_paying(geometry: Geometry) -> int | None:
    """For a signal under large filters, return the fewest outputs that repay fetching their transforms.

    No one length is typical there: the same layer may get a stream's few frames, or minutes of sound.
    """
    is_large = geometry.channels * geometry.outputs * geometry.taps >= _LARGE_WEIGHTS
    if geometry.is_one_row and is_large and can_transform(geometry):
        for length in _SIGNAL_LENGTHS:
            if choose_parts(sheets_of(geometry, (1, geometry.outputs, 1, length)), True, False)[0] < 1:
                return length
    return None
