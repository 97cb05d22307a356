"""When Winograd convolution pays, and with which tiles. Costs count multiply-adds."""

from functools import lru_cache

# With more, one transformed tile would take too much scratch.
MOST_CHANNELS = 16384
# Fetching a filter value from memory takes as long as using it on this many tiles or pixels.
_FETCH_COST = 14
# Of taking one value through a transform.
_TRANSFORM_COST = 24
# Channels times outputs. Tiles of 2, 4 and 6 take 1.8, 4 and 7 times the weights' memory, and must earn it.
_LARGE_FILTERS, _HANDICAPS = 1 << 16, {2: 1.0, 4: 1.1, 6: 1.4}
# In a whole model such filters do not stay in any cache, either.
_LARGE_FETCH_COST = 28
# A split window must cost at most this share of its direct sum, to be worth the memory and the rounding.
_SPLITTING_GAIN = 0.9
# Transformed filters of so few values may be any multiple of the weights' size.
_SMALL_FORM = 1 << 18


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_count(tile: int, batch: int, height: int, width: int) -> int:
    return batch * _ceil_div(height, tile) * _ceil_div(width, tile)


def in_vectors(channels: int) -> int:
    return _ceil_div(channels, 16) * 16


def _cost(tile: int, batch: int, channels: int, outputs: int, height: int, width: int, in_plan: bool) -> int:
    tiles = _tile_count(tile, batch, height, width)
    fetch = _LARGE_FETCH_COST if in_plan and channels * outputs >= 4 * _LARGE_FILTERS else _FETCH_COST
    products = channels * in_vectors(outputs) * max(tiles, fetch)
    transforms = _TRANSFORM_COST * (in_vectors(channels) + in_vectors(outputs)) * tiles
    return (tile + 2) ** 2 * (products + transforms)


@lru_cache(256)
def choose_tile(
    batch: int,
    channels: int,
    outputs: int,
    height: int,
    width: int,
    narrows: bool = False,
    in_plan: bool = False,
) -> int:
    """Tiles of 6 would magnify the rounding of 16-bit integers too much."""
    costs: dict[int, float] = {
        tile: _cost(tile, batch, channels, outputs, height, width, in_plan)
        for tile in ((2, 4) if narrows else (2, 4, 6))
    }
    if in_plan and channels * outputs >= _LARGE_FILTERS:
        costs = {tile: cost * _HANDICAPS[tile] for tile, cost in costs.items()}
    return min(costs, key=costs.__getitem__)


@lru_cache(256)
def pays(batch: int, channels: int, outputs: int, height: int, width: int, in_plan: bool) -> bool:
    direct = 9 * channels * in_vectors(outputs) * max(batch * height * width, _FETCH_COST)
    return min(_cost(tile, batch, channels, outputs, height, width, in_plan) for tile in (2, 4, 6)) < direct


@lru_cache(256)
def tile_for_parts(
    batch: int, channels: int, outputs: int, height: int, width: int, parts: int, taps: int, in_plan: bool
) -> int:
    """For a window that is split into 3x3 parts; 0 if a direct sum is better.

    Tiles of 6 gain little more, and have three to six times the error.
    """
    terms = channels * parts
    # Between these, a channels-last image could be read neither across its channels nor along its rows.
    if (channels > 4 and channels % 16) or terms > MOST_CHANNELS or terms * outputs > 2 * _LARGE_FILTERS:
        return 0
    if 36 * terms * outputs > max(7 * taps * channels * outputs, _SMALL_FORM):
        return 0
    direct = taps * channels * in_vectors(outputs) * batch * height * width
    # So few channels are transformed along their rows, for less than `_cost` counts.
    share = 1 if channels <= 4 else _SPLITTING_GAIN
    return 4 if _cost(4, batch, terms, outputs, height, width, in_plan) < share * direct else 0


@lru_cache(256)
def gradient_pays(batch: int, channels: int, layers: int, outputs: int, height: int, width: int) -> bool:
    """For the filters' gradient, with tiles of 4. Its values pass through memory between the stages."""
    tiles, terms, columns = (
        _tile_count(4, batch, height, width),
        layers * in_vectors(channels),
        in_vectors(outputs),
    )
    cost = 36 * (terms * columns * (tiles + _LARGE_FETCH_COST) + _TRANSFORM_COST * (terms + columns) * tiles)
    return (
        layers * channels <= MOST_CHANNELS and cost < 9 * layers * channels * columns * batch * height * width
    )
