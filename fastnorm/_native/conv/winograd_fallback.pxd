# Direct sums for the tiles that Winograd's convolution left out. See winograd_guard.pxd.

from libc.string cimport memchr

from fastnorm._native.common.counting cimport ceil_div, count_below, even_share, round_up
from fastnorm._native.common.image cimport Image, stack_of
from fastnorm._native.common.product cimport CHUNK, MOST_TERMS, TAPS_LEFT, Multiply, Product
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.conv.output cimport ConvOutput, emit, epilogue_on_box, set_work_each, start_convolution
from fastnorm._native.conv.patch cimport (
    Patch, add_tap_list, block_bytes, block_capacity, choose_patch, copy_patch, terms_of)
from fastnorm._native.conv.winograd_tiles cimport TileRun, count_alike, run_at
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real
from fastnorm.executor.signatures.convolution cimport ConvCall, FallbackCall, read_fallback_call

cdef enum:
    SEGMENT = 384
    WIDEST_BOX = 96

cdef struct Fallback:
    Scratch space
    Patch patch  # the largest that a thread has room for
    Image x
    ConvOutput stage
    Window down, across
    Multiply multiply
    const real* filters  # as direct.pxd reads them
    const char* uneven
    idx tile, spacing, tiles_down, tiles_across


cdef inline Window phase_window(Window window, idx spacing) noexcept nogil:
    window.stride *= spacing
    return window


cdef inline outlined sum_box(const Fallback* job, idx n, idx top, idx left, idx rows, idx columns,
                             const char* wanted, real* products) noexcept nogil:
    """Sums the columns that have a flag in `wanted`. They share one patch and one pass over the filters."""
    cdef Patch patch = job.patch
    cdef idx* starts = <idx*>(products + block_capacity(&patch) * CHUNK)
    cdef real* copy = <real*>(starts + block_capacity(&patch))
    cdef idx d = job.spacing, depth = terms_of(&patch), pixels = 0, first, count, y, x, length
    cdef const real* sums
    patch.y.window.padding, patch.x.window.padding = -origin(&job.down, top), -origin(&job.across, left)
    if patch.x.segments == 1:
        patch.x.length = reach(&patch.x.window, columns)
    copy_patch(copy, &patch, &job.x, n, 0, 0, 0)
    for y in range(rows):
        for x in range(columns):
            starts[pixels] = y * patch.y.output_pitch + x * patch.x.output_pitch
            pixels += wanted[x]
    cdef Product product = Product(copy, starts, <idx*>job.space.shared, NULL, products, pixels, depth, 0, 0,
                                   even_share(depth, MOST_TERMS), False, NULL, NULL)
    for first from 0 <= first < job.stage.out.channels by CHUNK:
        count = min(CHUNK, job.stage.out.channels - first)
        product.columns = product.pitch = round_up(count, LANES)
        product.right = job.filters + first * depth
        job.multiply(&product, TAPS_LEFT)
        sums, x = products, 0
        while x < columns:
            length = count_alike(wanted + x, columns - x)
            if wanted[x]:
                for y in range(rows):
                    emit(&job.stage, sums + y * (pixels // rows) * product.pitch, product.pitch, n, first,
                         count, top + y * d, left + x * d, length, d)
                if job.stage.program:
                    epilogue_on_box(&job.stage, n, first, count, top, rows, left + x, length)
                sums += length * product.pitch
            x += length


cdef inline void sum_run(const Fallback* job, TileRun run, const char* flags, real* scratch) noexcept nogil:
    """Covers the tiles that have a flag with boxes, each of which starts and ends in such a tile."""
    cdef idx d = job.spacing, height = job.patch.y.outputs, x = 0, y, i, width
    cdef idx rows = count_below(job.stage.out.height, run.y, d, job.tile)
    cdef idx columns = count_below(job.stage.out.width, run.x, d, run.tiles * job.tile)
    cdef const char* found
    cdef char wanted[WIDEST_BOX]
    while x < columns:
        found = <const char*>memchr(flags + x // job.tile, True, run.tiles - x // job.tile)
        if not found:
            return
        x, width = max(x, (found - flags) * job.tile), 0
        for i in range(min(job.patch.x.outputs, columns - x)):
            wanted[i] = flags[(x + i) // job.tile]
            if wanted[i]:
                width = i + 1
        for y from 0 <= y < (rows if width else 0) by height:
            sum_box(job, run.n, run.y + y * d, run.x + x * d, min(height, rows - y), width, wanted, scratch)
        x += width


cdef inline outlined fallback_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    """A task is a segment of a row of tiles."""
    cdef const Fallback* job = <Fallback*>context
    cdef idx segments = ceil_div(job.tiles_across, SEGMENT), task, row, column, tiles
    for task in range(start, stop):
        row, column = task // segments, task % segments * SEGMENT
        tiles = min(<idx>SEGMENT, job.tiles_across - column)
        sum_run(job, run_at(job.tile, job.spacing, job.tiles_down, row, column, tiles, 0),
                job.uneven + row * job.tiles_across + column, <real*>scratch_of(&job.space, thread))


cdef inline outlined bind_winograd_fallback(const Call* call, Job* base) noexcept nogil:
    cdef FallbackCall given = read_fallback_call(call)
    cdef const ConvCall* conv = &given.conv
    cdef Fallback* job = <Fallback*>base.arguments
    cdef const Image* out = &job.stage.out
    start_convolution(call, conv, base, &job.x, &job.stage)
    job.down, job.across = conv.windows.down, conv.windows.across
    job.filters, job.uneven = <const real*>conv.filters.data, given.uneven.data
    job.tile, job.spacing, job.multiply = given.tile, given.spacing, <Multiply>conv.multiply
    cdef idx d = job.spacing
    job.tiles_down, job.tiles_across = ceil_div(out.height, job.tile * d), ceil_div(out.width, job.tile * d)
    job.patch.stack = stack_of(conv.windows.deep, &job.x, out)
    choose_patch(&job.patch, phase_window(job.down, d), phase_window(job.across, d), job.tile,
                 max(WIDEST_BOX // job.tile, 24), job.x.channels, job.x.planar, call.l2_bytes)
    set_work_each(base, call, &job.stage, 1 + terms_of(&job.patch) / 16.0)
    base.thread_bytes = block_bytes(&job.patch)
    add_tap_list(base)
    add_phase(base, fallback_worker, out.batch * d * d * job.tiles_down * ceil_div(job.tiles_across, SEGMENT),
              1)
