"""When Winograd convolution pays, and with which tiles. Costs count multiply-adds."""

import math
from functools import lru_cache
from typing import NamedTuple

from fastnorm.launch.conv.geometry import in_vectors

# With more channels, one transformed tile would take too much scratch.
MOST_CHANNELS = 16384
# Fetching a filter value from memory takes as long as using it on this many tiles or pixels.
FETCH_COST = 14
# The cost of taking one value of an image through a transform.
_TRANSFORM_COST = 24
# The costs of making one value of the transformed filters, and of surveying one weight.
FILTER_TRANSFORM_COST, SURVEY_COST = 28, 45
# Channels times outputs. Smaller filters gain too little from those costs to give up a prepared call's bits.
_SMALLEST_PRICED = 1 << 14
# Channels times outputs. Tiles of 2, 4 and 6 take 1.8, 4 and 7 times the weights' memory, and must earn it.
LARGE_FILTERS, _HANDICAPS = 1 << 16, {2: 1.0, 4: 1.1, 6: 1.4}
# In a whole model such filters do not stay in any cache, either.
LARGE_FETCH_COST = 28
# Tiles of 6 take so much longer than their multiply-adds say, since their sums are kept short.
_SHORT_SUMS_COST = 1.13
# Rounding to int16 is not worth a smaller gain, which an epilogue can turn into a loss.
_HIGHEST_INT16_COST = 0.95
# What the transforms in depth cost for each channel. Their blocks lie within a plane, which must fill one.
_DEPTH_COST, _FEWEST_PLANE_TILES = 6, 9
# Transformed filters of so many values are not kept, if so many tiles share the cost of making them.
_HUGE_FILTERS, _TILES_FOR_REMAKING = 1 << 21, 256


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


def _cost(sizes: Sizes, tile: int, product_cost: float = 1) -> float:
    tiles, weights = sizes.tiles(tile), sizes.channels * in_vectors(sizes.outputs)
    is_large = sizes.in_plan and sizes.channels * sizes.outputs >= 4 * LARGE_FILTERS
    products = product_cost * weights * max(tiles, LARGE_FETCH_COST if is_large else FETCH_COST)
    transforms = _TRANSFORM_COST * (in_vectors(sizes.channels) + in_vectors(sizes.outputs)) * tiles
    packing = weights * (FILTER_TRANSFORM_COST * (tile + 2) ** 2 + SURVEY_COST * 9 * sizes.packs_every_time)
    is_priced = sizes.packs_every_time and sizes.channels * sizes.outputs >= _SMALLEST_PRICED
    is_priced |= (tile + 2) ** 2 > 9 * sizes.room
    return (tile + 2) ** 2 * (products + transforms) + packing * is_priced


@lru_cache(256)
def choose_tile(sizes: Sizes, tiles: tuple[int, ...]) -> int:
    is_large = sizes.in_plan and sizes.channels * sizes.outputs >= LARGE_FILTERS
    return min(tiles, key=lambda tile: _cost(sizes, tile) * (_HANDICAPS[tile] if is_large else 1))


@lru_cache(256)
def relative_cost(sizes: Sizes) -> float:
    """Return the cost of a 3x3 window with the best tile, as a share of the direct sum's."""
    pixels = max(sizes.tiles(1), FETCH_COST)
    return min(_cost(sizes, tile) for tile in _HANDICAPS) / (
        9 * sizes.channels * in_vectors(sizes.outputs) * pixels
    )


def int16_pays(sizes: Sizes, tiles: tuple[int, ...], product_cost: float) -> bool:
    """Whether these tiles, with products that cost so much, beat the best tiles in float32."""
    rival = choose_tile(sizes, tuple(_HANDICAPS))
    rival_cost = _cost(sizes, rival) * (_SHORT_SUMS_COST if rival == 6 else 1)
    return _cost(sizes, choose_tile(sizes, tiles), product_cost) < _HIGHEST_INT16_COST * rival_cost


def remaking_pays(sizes: Sizes, tile: int) -> bool:
    """Whether a plan should transform the filters at each run, to spare much memory for little time."""
    values = (tile + 2) ** 2 * sizes.channels * sizes.outputs
    return values >= _HUGE_FILTERS and sizes.tiles(tile) >= _TILES_FOR_REMAKING


def depth_pays(sizes: Sizes, planes: int, tile: int) -> bool:
    """Whether F(2, 3) along a volume's third axis, which saves a third of the products, repays its passes."""
    channels, outputs = sizes.channels // 3, in_vectors(sizes.outputs)
    saved = channels * outputs * (3 * planes - 4 * -(-planes // 2))
    return sizes._replace(batch=1).tiles(tile) >= _FEWEST_PLANE_TILES and saved > _DEPTH_COST * planes * (
        channels + outputs
    )


@lru_cache(256)
def gradient_pays(sizes: Sizes, layers: int) -> bool:
    """Whether tiles of 4 speed up the filters' gradient, whose values pass through memory between stages."""
    tiles, terms, columns = sizes.tiles(4), layers * in_vectors(sizes.channels), in_vectors(sizes.outputs)
    cost = 36 * (terms * columns * (tiles + LARGE_FETCH_COST) + _TRANSFORM_COST * (terms + columns) * tiles)
    channels = layers * sizes.channels
    return channels <= MOST_CHANNELS and cost < 9 * channels * columns * sizes.tiles(1)
