"""When Winograd convolution pays, and with which tiles and blocks."""

from functools import lru_cache

from fastnorm._native._cpu import L2_BYTES

_MOST_SCRATCH = 12 << 20
# The transformed tiles of fewer than this many blocks would not fit the scratch.
MOST_CHANNELS = 16384


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_count(tile: int, batch: int, height: int, width: int) -> int:
    return batch * _ceil_div(height, tile) * _ceil_div(width, tile)


def pays(channels: int, outputs: int, height: int, width: int) -> bool:
    return 8 <= channels <= MOST_CHANNELS and outputs >= 8 and min(height, width) >= 2


@lru_cache(256)
def choose_tile(batch: int, channels: int, outputs: int, height: int, width: int) -> int:
    def cost(tile: int) -> float:
        tiles = _tile_count(tile, batch, height, width)
        return (tile + 2) ** 2 * (channels * outputs * max(tiles, 10) + 24 * (channels + outputs) * tiles)

    return min((2, 4, 6), key=cost)


@lru_cache(256)
def block_tiles(tile: int, batch: int, channels: int, outputs: int, height: int, width: int) -> int:
    tiles = _tile_count(tile, batch, height, width)
    tile_bytes = 4 * (tile + 2) ** 2 * (channels + min(outputs, 64))
    most = min(max(L2_BYTES // 2 // tile_bytes, 24), 96, _MOST_SCRATCH // tile_bytes)
    return max(_ceil_div(tiles, _ceil_div(tiles, max(most, 1))), 1)
