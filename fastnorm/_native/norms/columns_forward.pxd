# The tasks of a forward pass over columns: whole strips or, where those are too few, pieces of them.
#
# Then the strips' tables are shared, and there are four phases: start each slice of columns, sum each
# part of a slice, finalize each slice, write each band of rows. The bits are the same.

from fastnorm._native.common.activation cimport activate
from fastnorm._native.common.counting cimport ceil_div, clamp, round_up
from fastnorm._native.common.sharing cimport cuts_for, shares_evenly
from fastnorm._native.norms.columns cimport (
    SCALE, ColumnStrip, Columns, RowBand, bands_between, channel_of, finalize_strip, measure_strip,
    merge_parts, place_strip, set_normalizing_terms, set_terms, start_strip, strip_bytes, sum_parts, terms_at)
from fastnorm._native.norms.moments cimport (
    EPILOGUE_PIECE, Affine, Norm, apply, bias_of, channel_terms, divide_exactly, run_epilogue, weight_of)
from fastnorm._native.runtime.job cimport GRAIN, Job, add_phase, outlined, scratch_of
from fastnorm._native.simd.vector cimport LANES, idx, real, stream_fence, vec, vfma, vget, vsplat, vwrite

cdef enum:
    # Slices start on whole vectors and cache lines of the tables.
    SLICE = 16


cdef inline void write_band(const ColumnStrip* strip, RowBand band, bint weight_per_row,
                            bint divides) noexcept nogil:
    cdef Norm norm = strip.job.norm
    cdef const real* tables = strip.tables
    cdef idx pitch = strip.job.pitch, row, c, at
    cdef vec weight, bias, value
    cdef Affine affine
    for row in range(band.rows):
        at = band.offset + row * band.step
        if weight_per_row:
            weight = vsplat(weight_of(&norm, band.first_row + row))
            bias = vsplat(bias_of(&norm, band.first_row + row))
        for c from 0 <= c < band.width by LANES:
            affine, value = terms_at(tables + c, pitch), vget(norm.x + at + c, band.width - c)
            value = divide_exactly(value, &affine) if divides else apply(value, &affine)
            value = vfma(value, weight, bias) if weight_per_row else activate(value, norm.activation)
            vwrite(norm.out + at + c, value, band.width - c, norm.stream)


cdef inline void run_band_epilogue(const Norm* norm, RowBand band) noexcept nogil:
    cdef idx row
    if band.width == band.step:
        run_epilogue(norm, band.offset, band.rows * band.width)
    else:
        for row in range(band.rows):
            run_epilogue(norm, band.offset + row * band.step, band.width)


cdef inline outlined write_strip(const ColumnStrip* strip, idx start, idx stop) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef RowBand bands[2]
    cdef idx piece, i
    for piece in range(start, stop):
        for i in range(bands_between(strip, piece * job.write_rows, job.write_rows, bands)):
            if job.weight_per_row:
                write_band(strip, bands[i], True, False)
            elif job.norm.divides:
                write_band(strip, bands[i], False, True)
            else:
                write_band(strip, bands[i], False, False)
            if job.norm.epilogue:
                run_band_epilogue(&job.norm, bands[i])
    if job.norm.stream:
        stream_fence()


cdef inline outlined set_final_terms(const ColumnStrip* strip) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef idx group, c
    if job.weight_per_row:
        set_normalizing_terms(strip)
        return
    for group in range(strip.columns // job.span):
        for c in range(group * job.span, (group + 1) * job.span):
            set_terms(strip, SCALE, c, channel_terms(&strip.moments[group], &job.norm, channel_of(strip, c)))


cdef inline idx writes_of(const Columns* job) noexcept nogil:
    return ceil_div(job.rows // job.fold, job.write_rows)


cdef inline outlined strips_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef ColumnStrip strip
    cdef idx index
    for index in range(start, stop):
        place_strip(&strip, job, index, scratch_of(&job.space, thread))
        measure_strip(&strip)
        set_final_terms(&strip)
        write_strip(&strip, 0, writes_of(job))


cdef inline outlined place_slice(ColumnStrip* strip, const Columns* job, idx number,
                                 idx width) noexcept nogil:
    """A slice is some columns of a strip in shared scratch. The last strip's last slices may have none."""
    cdef idx slices = ceil_div(job.strip_columns, width)
    cdef idx index = number // slices, first = number % slices * width
    place_strip(strip, job, index, job.space.shared + index * strip_bytes(job))
    strip.columns = clamp(strip.columns - first, 0, width)
    strip.offset, strip.first_column = strip.offset + first, strip.first_column + first
    strip.tables, strip.part_sums = strip.tables + first, strip.part_sums + first
    strip.first_group += first // job.span
    strip.moments += first // job.span


cdef inline outlined start_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef ColumnStrip strip
    cdef idx number
    for number in range(start, stop):
        place_slice(&strip, job, number, job.finalize_columns)
        start_strip(&strip)
        if job.norm.given:
            set_final_terms(&strip)


cdef inline outlined sum_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Tasks are in the order of memory, as in write_worker, so that a thread finds its rows in its cache."""
    cdef const Columns* job = <Columns*>context
    cdef ColumnStrip strip
    cdef idx slices = ceil_div(job.strip_columns, job.sum_columns), task, part
    for task in range(start, stop):
        part = task // slices % job.parts
        place_slice(&strip, job, task // slices // job.parts * slices + task % slices, job.sum_columns)
        sum_parts(&strip, part, part + 1, 0)


cdef inline outlined finalize_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef ColumnStrip strip
    cdef idx number
    for number in range(start, stop):
        place_slice(&strip, job, number, job.finalize_columns)
        merge_parts(&strip)
        finalize_strip(&strip)
        set_final_terms(&strip)


cdef inline outlined write_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef ColumnStrip strip
    cdef idx writes = writes_of(job), index
    for index in range(start // writes, ceil_div(stop, writes)):
        place_slice(&strip, job, index, job.strip_columns)
        write_strip(&strip, max(start - index * writes, 0), min(stop - index * writes, writes))


cdef inline void bind_forward_columns(Job* job) noexcept nogil:
    cdef Columns* columns = <Columns*>job.arguments
    cdef idx strips = columns.outer * columns.strips, width = columns.strip_columns, whole = columns.span
    columns.write_rows = max(EPILOGUE_PIECE // (columns.fold * width), 1)
    if columns.norm.given:
        columns.parts = 0
    if columns.rows * width <= GRAIN or shares_evenly(strips, job.team):
        job.thread_bytes = strip_bytes(columns)
        add_phase(job, strips_worker, strips, GRAIN // (columns.rows * width))
        return
    job.shared_bytes = strips * strip_bytes(columns)
    while whole % SLICE:
        whole *= 2
    columns.finalize_columns = columns.sum_columns = width
    if columns.fold == 1:
        columns.finalize_columns = round_up(ceil_div(width, ceil_div(job.team, strips)), whole)
    cdef idx slices = strips * ceil_div(width, columns.finalize_columns), parts = strips * columns.parts
    add_phase(job, start_worker, slices, 1)
    if not columns.norm.given:
        if columns.fold == 1 and not shares_evenly(parts, job.team):
            columns.sum_columns = round_up(ceil_div(width, cuts_for(parts, job.team)), 2 * SLICE)
        add_phase(job, sum_worker, parts * ceil_div(width, columns.sum_columns), 1)
        add_phase(job, finalize_worker, slices, 1)
    add_phase(job, write_worker, strips * writes_of(columns), GRAIN // EPILOGUE_PIECE)
