"""When Winograd convolution pays, and with which tiles and blocks. Costs count multiply-adds."""

from functools import lru_cache

from fastnorm._native.system._cpu import L2_BYTES

_MOST_SCRATCH = 12 << 20
# With more, one transformed tile would take too much of that.
MOST_CHANNELS = 16384
# Fetching a filter value from memory takes as long as using it on this many tiles or pixels.
_FETCH_COST = 14
# Of taking one value through a transform.
_TRANSFORM_COST = 24
# The kernel's limits: rows of the microkernel, tiles in a block, output channels in one product.
_BLOCK_ROWS, _MOST_TILES, _CHUNK = 6, 96, 64


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _tile_count(tile: int, batch: int, height: int, width: int) -> int:
    return batch * _ceil_div(height, tile) * _ceil_div(width, tile)


def in_vectors(channels: int) -> int:
    return _ceil_div(channels, 16) * 16


def _cost(tile: int, batch: int, channels: int, outputs: int, height: int, width: int) -> int:
    tiles = _tile_count(tile, batch, height, width)
    products = channels * in_vectors(outputs) * max(tiles, _FETCH_COST)
    transforms = _TRANSFORM_COST * (in_vectors(channels) + in_vectors(outputs)) * tiles
    return (tile + 2) ** 2 * (products + transforms)


@lru_cache(256)
def choose_tile(batch: int, channels: int, outputs: int, height: int, width: int) -> int:
    return min((2, 4, 6), key=lambda tile: _cost(tile, batch, channels, outputs, height, width))


@lru_cache(256)
def pays(batch: int, channels: int, outputs: int, height: int, width: int) -> bool:
    direct = 9 * channels * in_vectors(outputs) * max(batch * height * width, _FETCH_COST)
    return min(_cost(tile, batch, channels, outputs, height, width) for tile in (2, 4, 6)) < direct


@lru_cache(256)
def block_tiles(
    tile: int, threads: int, batch: int, channels: int, outputs: int, height: int, width: int
) -> int:
    tiles = _tile_count(tile, batch, height, width)
    tile_bytes = 4 * (tile + 2) ** 2 * (channels + min(outputs, _CHUNK))
    # Half the cache, unless so few tiles would leave the products waiting for the filters.
    most = (
        max(L2_BYTES // 2 // tile_bytes // _BLOCK_ROWS, 4 if channels * outputs <= 2**16 else 6) * _BLOCK_ROWS
    )
    most = max(min(most, _MOST_TILES, _MOST_SCRATCH // tile_bytes), 1)
    blocks = _ceil_div(tiles, most)
    if blocks >= 8 * threads:
        return most
    # A few blocks: make them equal, and as many as share out evenly once the outputs are split too.
    blocks = _ceil_div(4 * tiles, 5 * most) if most * tile_bytes < _MOST_SCRATCH // 2 else blocks
    while (blocks * _ceil_div(outputs, _CHUNK)) % threads and tiles // (blocks + 1) >= _BLOCK_ROWS:
        blocks += 1
    return min(_ceil_div(tiles, blocks), _MOST_TILES)
