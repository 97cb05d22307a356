# Resize of up to three axes by tables of taps, and its gradient.
#
# Slices are blended as they are read. The horizontal pass is dearer than the vertical one,
# so it runs where there are fewer rows.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.rows cimport real_type, worth_streaming
from fastnorm._native.resize.bands cimport (
    ResizeBand, bytes_under_strip, horizontal_then_vertical, vertical_then_horizontal)
from fastnorm._native.resize.filter_taps cimport (
    AxisFilter, Taps, fill_taps, resolve_filter, taps_bytes, transpose_taps)
from fastnorm._native.resize.half_bicubic cimport halve_bicubic_band
from fastnorm._native.resize.half_bilinear cimport halve_band
from fastnorm._native.resize.half_grey cimport halve_grey_band, has_even_windows
from fastnorm._native.resize.horizontal cimport RowFilter
from fastnorm._native.resize.horizontal_bytes cimport Quad, fill_quad
from fastnorm._native.resize.horizontal_permuted cimport Permutation, fill_permutation, table_reals
from fastnorm._native.resize.samples cimport is_half
from fastnorm._native.resize.separable_plan cimport (
    BATCH, CHANNEL, MANY_INTERLEAVED, PIXEL, PLANAR, ROW, SLICE, TABLE_TASKS, TILE_MARGIN, Separable,
    add_tile, choose_staging, describe_rows, is_vertical_first, plan_bands, plan_bytes, plan_permutations,
    plan_strips, share_scratch, suits_two_taps)
from fastnorm._native.resize.staging cimport (
    COMPACTED, UNSTAGED, Staging, compact_columns, compact_tile, transpose_tile)
from fastnorm._native.resize.two_taps cimport blend_band
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES, idx, real, stream_fence
from fastnorm.executor.signatures.resize cimport SeparableCall, read_separable_call


cdef inline Taps* forward_table(const Separable* job, int axis) noexcept nogil:
    return <Taps*>(job.space.shared + job.table_offsets[axis])


cdef inline Taps* table_in_use(const Separable* job, int axis) noexcept nogil:
    cdef const AxisFilter* kind = &job.filters[axis]
    return <Taps*>(<char*>forward_table(job, axis) + job.backward * taps_bytes(kind, kind.axis.size))


cdef inline idx* compacted_sources(const Separable* job) noexcept nogil:
    return <idx*>(job.space.shared + job.sources_offset)


cdef inline outlined taps_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx size
    cdef int axis
    for axis in range(3):
        size = job.filters[axis].axis.size
        fill_taps(forward_table(job, axis), <real*>(forward_table(job, axis) + size), &job.filters[axis],
                  size * start // TABLE_TASKS, size * stop // TABLE_TASKS)
    if job.staging.mode == COMPACTED:
        size = job.out.shape[PIXEL]
        compact_columns(&job.staging, forward_table(job, 2), compacted_sources(job),
                        job.filters[2].axis.length, size * start // TABLE_TASKS, size * stop // TABLE_TASKS)


cdef inline outlined transposing_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef Taps* to
    cdef int axis
    for axis in range(start, stop):
        to = table_in_use(job, axis)
        transpose_taps(to, <real*>(to + job.filters[axis].axis.length), forward_table(job, axis),
                       &job.filters[axis].axis)


cdef inline Quad* quad_of(const Separable* job, idx x) noexcept nogil:
    return <Quad*>(job.space.shared + job.quads_offset + x // 4 * job.band.bytes.quad_bytes)


cdef inline outlined quads_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx x
    for x from 4 * start <= x < 4 * stop by 4:
        fill_quad(quad_of(job, x), forward_table(job, 2) + x, job.out.shape[PIXEL] - x, job.band.bytes.shift)


cdef inline Permutation* permutation_of(const Separable* job, idx vector) noexcept nogil:
    return <Permutation*>(job.space.shared + job.permutations_offset) + vector


cdef inline real* permuted_table_of(const Separable* job, idx vector) noexcept nogil:
    return <real*>(job.space.shared + job.permuted_offset) + vector * table_reals(job.band.permuted_taps)


cdef inline outlined permutations_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef idx vector
    for vector in range(start, stop):
        fill_permutation(permutation_of(job, vector), permuted_table_of(job, vector), &job.band.horizontal,
                         table_in_use(job, 2), vector * LANES,
                         job.out.shape[PIXEL] * job.band.horizontal.channels)


cdef inline char* place_of(const View* view, idx n, idx plane, idx z, idx y, idx x) noexcept nogil:
    return view.data + view.itemsize * (n * view.steps[BATCH] + plane * view.steps[CHANNEL]
                                        + z * view.steps[SLICE] + y * view.steps[ROW] + x * view.steps[PIXEL])


cdef inline void stage_tile(const Separable* job, ResizeBand* band, idx x, char* tile) noexcept nogil:
    """Points the band, whose first column is `x`, at a copy of its sources."""
    cdef const Staging* staging = &job.staging
    cdef char* table = tile + staging.rows * staging.pitch + TILE_MARGIN
    cdef const Taps* columns = band.horizontal.columns
    cdef const Taps* last_column = columns + band.horizontal.pixels - 1
    cdef const Taps* last_row = band.taps + band.rows - 1
    cdef idx top = band.taps.first, left = columns.first
    if staging.mode == COMPACTED:
        compact_tile(staging, tile, band.source, compacted_sources(job) + x * staging.pieces,
                     band.horizontal.pixels, band.taps, band.rows, <Taps*>table)
        band.source, band.taps = tile - x * staging.taps * staging.pixel_size, <Taps*>table
    else:
        transpose_tile(staging, tile, band.source + top * staging.row_step + left * staging.pixel_step,
                       last_row.first + last_row.count - top, last_column.first + last_column.count - left,
                       <idx*>table)
        band.source = tile - top * staging.pitch - left * staging.pixel_size


cdef inline outlined separable_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Separable* job = <Separable*>context
    cdef ResizeBand band = job.band
    cdef RowFilter* horizontal = &band.horizontal
    cdef idx task, rest, x, y, z, n, plane
    share_scratch(job, &band, <char*>scratch_of(&job.space, thread))
    band.vertical = &job.filters[1]
    band.unit_weight = 1
    for task in range(start, stop):
        x, rest = task % job.strips * job.strip_pixels, task // job.strips
        y, rest = rest % job.bands * job.band_rows, rest // job.bands
        z, rest = rest % job.out.shape[SLICE], rest // job.out.shape[SLICE]
        plane, n = rest % job.planes, rest // job.planes
        horizontal.slices, horizontal.columns = table_in_use(job, 0)[z], table_in_use(job, 2) + x
        horizontal.pixels = min(job.strip_pixels, job.out.shape[PIXEL] - x)
        band.lowest, band.source_bytes = bytes_under_strip(horizontal)
        if band.permutes:
            band.permutations = permutation_of(job, x * horizontal.channels // LANES)
            band.permuted_table = permuted_table_of(job, x * horizontal.channels // LANES)
        elif band.in_bytes:
            band.bytes.quads = quad_of(job, x)
        band.taps, band.rows = table_in_use(job, 1) + y, min(job.band_rows, job.out.shape[ROW] - y)
        band.source = place_of(&job.x, n, plane, horizontal.slices.first, 0, 0) + job.start
        band.out = place_of(&job.out, n, plane, z, y, x)
        if job.staging.mode != UNSTAGED:
            stage_tile(job, &band, x, <char*>scratch_of(&job.space, thread) + job.tile_offset)
        if not IS_DOUBLE and band.bytes.halves_bicubic:
            halve_bicubic_band(&band, y)
        elif not IS_DOUBLE and band.bytes.halves:
            halve_band(&band)
        elif job.halves_grey:
            halve_grey_band(&band, job.filters[2].radius)
        elif job.blends_pixels:
            blend_band(&band)
        elif job.vertical_first:
            vertical_then_horizontal(&band)
        else:
            horizontal_then_vertical(&band)
    if band.stream:
        stream_fence()


cdef inline outlined bind_separable(const Call* call, Job* base) noexcept nogil:
    cdef Separable* job = <Separable*>base.arguments
    cdef SeparableCall arguments = read_separable_call(call)
    cdef const View* out = &job.out
    cdef ResizeBand* band = &job.band
    cdef int axis
    job.x, job.out, job.backward = arguments.source[0], arguments.out[0], arguments.backward
    band.many_channels = arguments.layout == MANY_INTERLEAVED
    resolve_filter(&job.filters[0], &arguments.slices, &arguments.filter)
    resolve_filter(&job.filters[1], &arguments.rows, &arguments.filter)
    resolve_filter(&job.filters[2], &arguments.columns, &arguments.filter)
    for axis in range(3):
        job.table_offsets[axis] = base.shared_bytes
        base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.size)
        if job.backward:
            base.shared_bytes += taps_bytes(&job.filters[axis], job.filters[axis].axis.length)
    band.in_bytes = not IS_DOUBLE and job.x.itemsize == 1 and not band.many_channels
    band.row_bytes, band.out_row_bytes = job.x.steps[ROW] * job.x.itemsize, out.steps[ROW] * out.itemsize
    band.out_pixel_step, band.row_advance = out.steps[PIXEL], ceil_div(job.x.shape[ROW], out.shape[ROW])
    job.quads_offset = band.bytes.quad_bytes = band.bytes.halves = band.bytes.halves_bicubic = 0
    band.source_type, band.out_type, job.vertical_first = job.x.type, out.type, is_vertical_first(job)
    job.blends_pixels = suits_two_taps(job, &arguments)
    choose_staging(job, base, &arguments)
    describe_rows(job, arguments.layout)
    job.halves_grey = (job.vertical_first and has_even_windows(&job.filters[2])
                       and band.horizontal.pixel_step == band.out_pixel_step == 1
                       and not (job.backward or band.in_bytes or is_half(out.type))
                       and not (band.horizontal.clips or band.horizontal.mirrored))
    if not IS_DOUBLE and band.in_bytes:
        plan_bytes(job, base)
    cdef idx permuted_vectors = plan_permutations(job, base)
    plan_strips(job)
    plan_bands(job, set_work(base, call, elements_of(&job.x) + elements_of(out)))
    base.thread_bytes = share_scratch(job, band, <char*>job)
    if job.staging.mode != UNSTAGED:
        add_tile(job, base)
    cdef idx steps = out.steps[BATCH] | out.steps[SLICE] | out.steps[ROW]
    steps |= out.steps[CHANNEL if arguments.layout == PLANAR else PIXEL]
    band.stream = out.type == real_type() and worth_streaming(call, out.data, elements_of(out), steps)
    add_phase(base, taps_worker, TABLE_TASKS, 1)
    if job.backward:
        add_phase(base, transposing_worker, 3, 1)
    elif band.in_bytes and not band.bytes.halves:
        add_phase(base, quads_worker, ceil_div(out.shape[PIXEL], 4), 64)
    if band.permutes:
        add_phase(base, permutations_worker, permuted_vectors, 64)
    add_phase(base, separable_worker,
              out.shape[BATCH] * job.planes * out.shape[SLICE] * job.bands * job.strips,
              GRAIN // (job.band_rows * job.strip_pixels * band.horizontal.channels))
