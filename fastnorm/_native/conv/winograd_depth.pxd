# Winograd's method along a volume's third axis too: F(2, 3) on planes that are already transformed.
#
# A task takes a block of tiles through a run of planes, two at a time, and keeps four transformed planes in a
# ring. F(2, 3) makes each output from the three inputs of its own window, so the planes' guard is enough.

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.common.lookahead cimport Lookahead, clear_lookahead, spread_over
from fastnorm._native.common.product cimport CHUNK, Product, steps_of
from fastnorm._native.conv.winograd_steps cimport (
    check_tiles, expect_tiles, has_tall_blocks, multiply_chunk, positions_of, product_of, read_layer,
    ring_task, strip_size, tiles_read_at_once, write_chunk)
from fastnorm._native.conv.winograd_strips cimport MOST_TILES, WRITTEN_PIXELS, Winograd, list_runs
from fastnorm._native.conv.winograd_tiles cimport TileRun
from fastnorm._native.conv.winograd_transforms cimport transform_input, transform_output
from fastnorm._native.runtime.job cimport outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload

cdef enum:
    PLANES = 2
    DEPTH_POINTS = PLANES + 2


cdef inline idx depth_bytes(const Winograd* job) noexcept nogil:
    """The scratch has the ring, one position's inputs and products at each point, and all the products."""
    cdef idx positions = positions_of(job)
    return sizeof(real) * (DEPTH_POINTS * (positions + 1) * job.input_plane
                           + (DEPTH_POINTS + PLANES * positions) * job.product_plane)


cdef inline outlined multiply_in_depth(const Winograd* job, Product* product, idx channel, real** layers,
                                       real* inputs, real* products) noexcept nogil:
    cdef idx positions = positions_of(job), input_plane = job.input_plane, plane = job.product_plane
    cdef real* at_points = inputs + DEPTH_POINTS * input_plane
    cdef vec values[DEPTH_POINTS]
    cdef idx position, at, point
    for position in range(positions):
        for at from 0 <= at < input_plane by LANES:
            for point in range(DEPTH_POINTS):
                values[point] = vload(layers[point] + position * input_plane + at)
            transform_input(DEPTH_POINTS, values, inputs + at, input_plane)
        for point in range(DEPTH_POINTS):
            product.left, product.result = inputs + point * input_plane, at_points + point * plane
            multiply_chunk(job, product, channel, position * DEPTH_POINTS + point, positions * DEPTH_POINTS,
                           0)
        for at from 0 <= at < product.rows * product.columns by LANES:
            transform_output(DEPTH_POINTS, PLANES, at_points + at, plane, products + position * plane + at,
                             positions * plane)


cdef inline outlined convolve_planes(const Winograd* job, idx first_tile, idx tiles, idx each, idx iteration,
                                     idx planes, real* strip, int* uneven_for) noexcept nogil:
    """Makes up to two planes, whose tiles are `each` apart."""
    cdef idx positions = positions_of(job), slot = positions * job.input_plane, layer, plane, first, following
    cdef real* ring = strip + strip_size(job)
    cdef real* inputs = ring + DEPTH_POINTS * slot
    cdef real* products = inputs + DEPTH_POINTS * (job.input_plane + job.product_plane)
    cdef real* layers[DEPTH_POINTS]
    cdef TileRun runs[MOST_TILES]
    cdef Lookahead ahead
    cdef Product product = product_of(job, tiles, NULL, &ahead)
    cdef idx run_count = list_runs(job, first_tile, tiles, tiles_read_at_once(job), runs, NULL, False)
    cdef idx even = 0
    for plane in range(planes):
        even += check_tiles(job, first_tile + plane * each, tiles, iteration + plane, strip, uneven_for)
    for layer in range(DEPTH_POINTS):
        layers[layer] = ring + (iteration + layer) % DEPTH_POINTS * slot
        if iteration == 0 or layer >= DEPTH_POINTS - PLANES:
            read_layer(job, runs, run_count, layer, strip, layers[layer])
    clear_lookahead(&ahead, job.l2_bytes)
    for plane in range(PLANES):
        following = first_tile + (PLANES + plane) * each
        expect_tiles(job, &ahead, following, clamp(job.tiles - following, 0, tiles), False)
    cdef bint is_tall = has_tall_blocks(job)
    spread_over(&ahead,
                DEPTH_POINTS * positions * steps_of(&product, job.stage.out.channels) // (1 + is_tall))
    product.lookahead = &ahead if ahead.lines else NULL
    for first from 0 <= first < (job.stage.out.channels if even else 0) by CHUNK:
        multiply_in_depth(job, &product, first, layers, inputs, products)
        for plane in range(planes):
            run_count = list_runs(job, first_tile + plane * each, tiles, WRITTEN_PIXELS // job.tile, runs,
                                  job.uneven + first_tile + plane * each, False)
            write_chunk(job, runs, run_count, first, strip, products + plane * positions * job.product_plane,
                        product.columns)


cdef inline outlined depth_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Winograd* job = <Winograd*>context
    cdef int uneven_for[MOST_TILES]
    cdef idx task, first, tiles, planes, each, iteration
    for task in range(start, stop):
        first, tiles, planes, each = ring_task(job, task)
        for iteration from 0 <= iteration < planes by PLANES:
            convolve_planes(job, first + iteration * each, tiles, each, iteration,
                            min(<idx>PLANES, planes - iteration), <real*>scratch_of(&job.space, thread),
                            uneven_for)
