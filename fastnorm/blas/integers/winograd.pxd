# Exact 3x3 convolutions of bytes by Winograd's F(2,3), for processors whose products of bytes are slow.
#
# A tile of 2x2 outputs reads a window of 4x4 pixels at stride 2, which is how layer.pxd is made to list them.
# Pixels and filters are transformed in int16, and each of the 16 points is a product of pairs. The filters'
# transform is doubled along both axes to keep it whole, so the sums come out four times too large.

from libc.string cimport memset

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, block_and_split, cut_for_team, split_range
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK, PANEL
from fastnorm._native.runtime.job cimport Call, Job, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.bits cimport vint_add, vint_subtract
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vstore
from fastnorm.blas.integers.formats cimport PAIRS
from fastnorm.blas.integers.layer cimport Layer, list_places, write_sums
from fastnorm.blas.integers.microkernel cimport IntegerProduct, multiply_integers
from fastnorm.blas.integers.pairing cimport vadd_halves, vsubtract_halves
from fastnorm.executor.signatures.integers cimport read_integer_layer_call

cdef extern from * nogil:
    """
    #define vint_quarter(v) ((vec)((ivec)(v) >> 2))
    """
    vec vint_quarter(vec)

cdef enum:
    POINTS = 16
    MOST_TILES = 60
    # The products of one panel lie as [tile][point][column], with a gap for the cache's sake.
    TILE_PRODUCTS = (POINTS + 1) * PANEL

# The layer's rows are tiles, and so are its call's height and width.
cdef struct TiledLayer:
    Layer layer
    idx height, width  # in pixels
    idx words, tile_words  # of a point, and of a transformed tile with its gap
    idx products_at, transformed_at  # in a thread's scratch


cdef inline void transform_line(vec* line, int step) noexcept nogil:
    line[0], line[step], line[2 * step], line[3 * step] = (
        vsubtract_halves(line[0], line[2 * step]), vadd_halves(line[step], line[2 * step]),
        vsubtract_halves(line[2 * step], line[step]), vsubtract_halves(line[step], line[3 * step]))


cdef inline outlined transform_tiles(const TiledLayer* job, const real** places, real* to,
                                     idx tiles) noexcept nogil:
    """Write each tile's points, and list them in place of its pixels."""
    cdef vec values[POINTS]
    cdef idx pitch = job.layer.tap_pitch, words = job.words, tile, k
    cdef int i
    for tile in range(tiles):
        for k from 0 <= k < words by LANES:
            for i in range(POINTS):
                values[i] = vload(places[i * pitch + tile] + k)
            for i in range(4):
                transform_line(values + 4 * i, 1)
            for i in range(4):
                transform_line(values + i, 4)
            for i in range(POINTS):
                vstore(to + i * words + k, values[i])
        for i in range(POINTS):
            places[i * pitch + tile] = to + i * words
        to += job.tile_words


cdef inline void sum_line(vec* line, int step) noexcept nogil:
    """The first two of the four become the outputs."""
    line[0], line[step] = (vint_add(vint_add(line[0], line[step]), line[2 * step]),
                           vint_subtract(vint_subtract(line[step], line[2 * step]), line[3 * step]))


cdef inline outlined transform_back(const Layer* layer, const real* products, real* sums,
                                    idx tiles) noexcept nogil:
    """The sums have all tiles' upper pixels, and then their lower ones."""
    cdef vec values[POINTS]
    cdef idx pitch = layer.pitch, lower = 2 * layer.block_rows * pitch, _tile, column
    cdef int i
    for _tile in range(tiles):
        for column from 0 <= column < PANEL by LANES:
            for i in range(POINTS):
                values[i] = vload(products + i * PANEL + column)
            for i in range(4):
                sum_line(values + i, 4)
            for i in range(2):
                sum_line(values + 4 * i, 1)
            for i in range(4):
                vstore(sums + i // 2 * lower + i % 2 * pitch + column,
                       vint_quarter(values[i // 2 * 4 + i % 2]))
        products, sums = products + TILE_PRODUCTS, sums + 2 * pitch


cdef inline void write_tiles(const TiledLayer* job, real* sums, idx tile, idx stop, idx first,
                             idx columns) noexcept nogil:
    cdef const Layer* layer = &job.layer
    cdef idx down = layer.call.height, across = layer.call.width, image, top, left, count, line
    while tile < stop:
        image, top, left = tile // across // down, tile // across % down, tile % across
        count = min(stop - tile, across - left)
        for line in range(min(2, job.height - 2 * top)):
            write_sums(layer, sums + line * 2 * layer.block_rows * layer.pitch,
                       (image * job.height + 2 * top + line) * job.width + 2 * left,
                       min(2 * count, job.width - 2 * left), first, columns)
        tile, sums = tile + count, sums + 2 * count * layer.pitch


cdef inline outlined tiles_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const TiledLayer* job = <TiledLayer*>context
    cdef const Layer* layer = &job.layer
    cdef char* scratch = <char*>scratch_of(&layer.space, thread)
    cdef const real** places = <const real**>(scratch + layer.places_at)
    cdef real* products = <real*>(scratch + job.products_at)
    cdef IntegerProduct product = IntegerProduct(PAIRS, NULL, NULL, NULL, 0, PANEL, TILE_PRODUCTS, 1, 0, 0, 0,
                                                 job.words, NULL)
    cdef idx task, block, split, top, first, end, columns, column, point
    memset(scratch + layer.padding_at, 0, job.words * sizeof(real))
    for task in range(start, stop):
        block, split = block_and_split(task, layer.blocks, layer.splits, layer.by_rows)
        top = block * layer.block_rows
        product.rows = min(layer.block_rows, layer.rows - top)
        list_places(layer, places, <real*>(scratch + layer.padding_at), top, product.rows)
        transform_tiles(job, places, <real*>(scratch + job.transformed_at), product.rows)
        first, end = split_range(layer.columns, PANEL, split, layer.splits)
        product.right = <real*>layer.call.panels.data + first * layer.call.column_words
        while first < end:
            columns = min(<idx>CHUNK, end - first)
            for column from 0 <= column < columns by PANEL:
                for point in range(POINTS):
                    product.left, product.result = places + point * layer.tap_pitch, products + point * PANEL
                    multiply_integers(&product)
                    product.right += job.words * PANEL
                transform_back(layer, products, <real*>scratch + column, product.rows)
            write_tiles(job, <real*>scratch, top, top + product.rows, first, columns)
            first += columns


cdef inline outlined bind_winograd_layer(const Call* call, Job* base) noexcept nogil:
    """The weights must fill whole panels."""
    cdef TiledLayer* job = <TiledLayer*>base.arguments
    cdef Layer* layer = &job.layer
    layer.call, layer.program, layer.program_views = (
        read_integer_layer_call(call), call.program, call.program_views)
    job.height, job.width, job.words = layer.call.height, layer.call.width, layer.call.column_words // POINTS
    layer.call.height, layer.call.width = ceil_div(job.height, 2), ceil_div(job.width, 2)
    layer.call.down.size = layer.call.across.size = 4
    layer.call.down.stride = layer.call.across.stride = 2
    layer.rows = layer.call.image.shape[0] * layer.call.height * layer.call.width
    layer.columns, layer.taps, job.tile_words = layer.call.out.shape[1], POINTS, POINTS * job.words + 16
    cdef double each = 4 + job.words + 4 * (call.program.cost if call.program else 0)
    cdef int team = set_work(base, call, layer.columns * (layer.rows * each + layer.call.column_words))
    # A block's transformed tiles are read again for each panel, and so should stay in the second cache.
    cdef idx most = clamp(call.l2_bytes // 2 // (job.tile_words * <idx>sizeof(real)), 24, MOST_TILES)
    cdef Cut cut = Cut(min(round_up(even_share(layer.rows, most), BLOCK_ROWS), layer.rows), 1)
    cdef Extent extent = Extent(1, layer.rows, 2, 1, layer.columns, 4, 8)
    layer.by_rows = cut_for_team(&cut, &extent, team, 4 * (layer.call.depth + layer.columns),
                                 layer.call.column_words * sizeof(real))
    layer.block_rows, layer.blocks, layer.splits = cut.block, ceil_div(layer.rows, cut.block), cut.splits
    layer.pitch, layer.tap_pitch = CHUNK + 16, cut.block + 2
    job.products_at = 4 * cut.block * layer.pitch * sizeof(real)
    job.transformed_at = round_up(job.products_at + layer.tap_pitch * TILE_PRODUCTS * sizeof(real), 64)
    layer.padding_at = job.transformed_at + cut.block * job.tile_words * sizeof(real)
    layer.places_at = layer.padding_at + job.words * sizeof(real)
    base.thread_bytes, base.flushes = layer.places_at + POINTS * layer.tap_pitch * sizeof(real*), True
    add_phase(base, tiles_worker, layer.blocks * layer.splits, 1)
