"""When Winograd convolution pays, and with which tiles. Costs count multiply-adds."""

import math
from functools import lru_cache
from typing import NamedTuple

from fastnorm.launch.conv.geometry import in_vectors

# With more channels, one transformed tile would take too much scratch.
MOST_CHANNELS = 16384
# For a window that is split into parts, tiles of 6 gain little more, and have three to six times the error.
SPLIT_TILE = 4
# Fetching a filter value from memory takes as long as using it on this many tiles or pixels.
_FETCH_COST = 14
# The cost of taking one value of an image through a transform.
_TRANSFORM_COST = 24
# The costs of making one value of the transformed filters, and of surveying one weight.
_FILTER_TRANSFORM_COST, _SURVEY_COST = 28, 45
# Channels times outputs. Smaller filters gain too little from those costs to give up a prepared call's bits.
_SMALLEST_PRICED = 1 << 14
# Channels times outputs. Tiles of 2, 4 and 6 take 1.8, 4 and 7 times the weights' memory, and must earn it.
_LARGE_FILTERS, _HANDICAPS = 1 << 16, {2: 1.0, 4: 1.1, 6: 1.4}
# In a whole model such filters do not stay in any cache, either.
_LARGE_FETCH_COST = 28
# A split window must cost at most this share of its direct sum, to be worth the memory and the rounding.
_SPLITTING_GAIN = 0.9
# Transformed filters of so few values may be any multiple of the weights' size.
_SMALL_FILTERS = 1 << 18


class Sizes(NamedTuple):
    """An undilated convolution of images. The height and the width are the result's."""

    batch: int
    channels: int
    outputs: int
    height: int
    width: int
    in_plan: bool = False
    packs_every_time: bool = False
    room: float = math.inf  # transformed filters of more than so many times the weights are not kept

    def tiles(self, tile: int) -> int:
        return self.batch * -(-self.height // tile) * -(-self.width // tile)


def _cost(sizes: Sizes, tile: int) -> int:
    tiles, weights = sizes.tiles(tile), sizes.channels * in_vectors(sizes.outputs)
    is_large = sizes.in_plan and sizes.channels * sizes.outputs >= 4 * _LARGE_FILTERS
    products = weights * max(tiles, _LARGE_FETCH_COST if is_large else _FETCH_COST)
    transforms = _TRANSFORM_COST * (in_vectors(sizes.channels) + in_vectors(sizes.outputs)) * tiles
    packing = weights * (_FILTER_TRANSFORM_COST * (tile + 2) ** 2 + _SURVEY_COST * 9 * sizes.packs_every_time)
    is_remade = sizes.packs_every_time or (tile + 2) ** 2 > 9 * sizes.room
    is_priced = is_remade and sizes.channels * sizes.outputs >= _SMALLEST_PRICED
    return (tile + 2) ** 2 * (products + transforms) + packing * is_priced


@lru_cache(256)
def choose_tile(sizes: Sizes, tiles: tuple[int, ...]) -> int:
    is_large = sizes.in_plan and sizes.channels * sizes.outputs >= _LARGE_FILTERS
    return min(tiles, key=lambda tile: _cost(sizes, tile) * (_HANDICAPS[tile] if is_large else 1))


@lru_cache(256)
def relative_cost(sizes: Sizes) -> float:
    """Return the cost of a 3x3 window with the best tile, as a share of the direct sum's."""
    pixels = max(sizes.tiles(1), _FETCH_COST)
    return min(_cost(sizes, tile) for tile in _HANDICAPS) / (
        9 * sizes.channels * in_vectors(sizes.outputs) * pixels
    )


@lru_cache(256)
def split_cost(sizes: Sizes, parts: int, taps: int) -> float:
    """Return the same for a window of so many taps that is split into 3x3 parts."""
    channels, outputs, terms = sizes.channels, sizes.outputs, sizes.channels * parts
    # Between these, a channels-last image could be read neither across its channels nor along its rows.
    if (channels > 4 and channels % 16) or terms > MOST_CHANNELS or terms * outputs > 2 * _LARGE_FILTERS:
        return math.inf
    if 36 * terms * outputs > max(7 * taps * channels * outputs, _SMALL_FILTERS):
        return math.inf
    direct = taps * channels * in_vectors(outputs) * sizes.tiles(1)
    # So few channels are transformed along their rows, for less than `_cost` counts.
    share = 1 if channels <= 4 else _SPLITTING_GAIN
    return _cost(sizes._replace(channels=terms), SPLIT_TILE) / (share * direct)


@lru_cache(256)
def gradient_pays(sizes: Sizes, layers: int) -> bool:
    """Whether tiles of 4 speed up the filters' gradient, whose values pass through memory between stages."""
    tiles, terms, columns = sizes.tiles(4), layers * in_vectors(sizes.channels), in_vectors(sizes.outputs)
    cost = 36 * (terms * columns * (tiles + _LARGE_FETCH_COST) + _TRANSFORM_COST * (terms + columns) * tiles)
    channels = layers * sizes.channels
    return channels <= MOST_CHANNELS and cost < 9 * channels * columns * sizes.tiles(1)
