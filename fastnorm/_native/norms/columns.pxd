# Norms whose groups are columns of matrices: channels-last arrays, and norms over an inner axis.
#
# The array is [outer][row][column], and `span` adjacent columns make a group. A thread takes a
# strip of columns, lanes across them. Its rows are cut into parts, whose sums are merged in a
# fixed order. Narrow matrices are folded, several rows to one, to fill the lanes.

from libc.math cimport INFINITY

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.rows cimport fill
from fastnorm._native.norms.moments cimport (
    SAMPLES, Affine, Moments, Norm, Sums, affine_terms, apply, centre, finalize, given_moments, report,
    unmeasured)
from fastnorm._native.runtime._team cimport run
from fastnorm._native.runtime.job cimport GRAIN, Scratch, Worker, outlined
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, LINE_ELEMS, elem, idx, prefetch_far, real, vabs, vec, vfma, vget, vkeep, vless, vload,
    vsplat, vstore, vzero)

cdef enum:
    ROWS_AT_ONCE = 8
    MOST_PARTS = 64
    # A strip's tables, each with a value for every column: the four terms of an Affine, then
    # what the backward pass adds.
    SCALE = 0, SHIFT, GAIN, OFFSET, WEIGHT, MEAN, MEAN_PRODUCT, RSTD, TABLES

cdef struct Columns:
    Scratch space
    Norm norm
    idx outer, rows, columns, span
    # Each row has one weight, or else `repeat` adjacent columns share one.
    bint weight_per_row
    idx repeat
    idx strip_columns, strips, fold, pitch, parts, part_rows, slab_strips
    int inner_team  # above 1 if one task takes all strips, and shares out the parts of each
    # For the forward pass: folded rows written at once, and columns to a task where strips are sliced.
    idx write_rows, finalize_columns, sum_columns

cdef struct ColumnStrip:
    const Columns* job
    idx offset, first_group, first_column, columns
    real* tables  # [table][pitch]
    real* part_sums  # [part][first, its error, second, its error][pitch]
    Moments* moments
    real* slab_sums
    bint backward

# Folded rows of a strip.
cdef struct RowBand:
    idx offset, first_row, rows, width, step


cdef inline idx strip_bytes(const Columns* job) noexcept nogil:
    cdef idx tables = (TABLES + 4 * job.parts) * job.pitch * sizeof(real)
    return round_up(tables + job.strip_columns // job.span * sizeof(Moments), CACHE_LINE)


cdef inline outlined place_strip(ColumnStrip* strip, const Columns* job, idx index,
                                 void* memory) noexcept nogil:
    cdef idx first = index % job.strips * job.strip_columns
    cdef real* tables = <real*>memory
    cdef real* part_sums = tables + TABLES * job.pitch
    cdef idx matrix = index // job.strips
    strip[0] = ColumnStrip(job, matrix * job.rows * job.columns + first,
                           (matrix * job.columns + first) // job.span, first,
                           min(job.strip_columns, job.columns - first), tables, part_sums,
                           <Moments*>(part_sums + 4 * job.parts * job.pitch), NULL, False)


cdef inline int bands_between(const ColumnStrip* strip, idx first, idx count, RowBand* bands) noexcept nogil:
    """Lists up to `count` folded rows and, after the last of all, the rows left over from folding."""
    cdef const Columns* job = strip.job
    cdef idx step = job.fold * job.columns, rows = job.rows // job.fold
    bands[0] = RowBand(strip.offset + first * step, first, min(count, rows - first), job.fold * strip.columns,
                       step)
    bands[1] = RowBand(strip.offset + rows * step, rows, 1, job.rows % job.fold * strip.columns, step)
    return 2 if first + count >= rows and bands[1].width else 1


cdef inline int bands_of(const ColumnStrip* strip, idx part, RowBand* bands) noexcept nogil:
    return bands_between(strip, part * strip.job.part_rows, strip.job.part_rows, bands)


cdef inline void each_part(Worker worker, ColumnStrip* strip) noexcept nogil:
    run(worker, strip, strip.job.parts, 1, strip.job.inner_team)


cdef inline void set_terms(const ColumnStrip* strip, int table, idx column,
                           (real, real, real, real) terms) noexcept nogil:
    cdef idx pitch = strip.job.pitch, _copy
    cdef real* at = strip.tables + table * pitch + column
    for _copy in range(strip.job.fold):
        at[0], at[pitch], at[2 * pitch], at[3 * pitch] = terms
        at += strip.columns


cdef inline void clear_tables(const ColumnStrip* strip, real* tables, int count) noexcept nogil:
    cdef int i
    for i in range(count):
        fill(tables + i * strip.job.pitch, strip.job.fold * strip.columns, vzero())


cdef inline Affine terms_at(const real* tables, idx pitch) noexcept nogil:
    return Affine(vload(tables), vload(tables + pitch), vload(tables + 2 * pitch), vload(tables + 3 * pitch))


cdef inline void add_compensated(real* sum, idx pitch, vec value) noexcept nogil:
    """This is Kahan's summation. The running error is kept `pitch` after the sum."""
    cdef vec before = vload(sum), term = value - vload(sum + pitch), after = before + term
    vstore(sum, after)
    # An infinite sum has no error to carry.
    vstore(sum + pitch, vless(vabs(after), vsplat(INFINITY), (after - before) - term, vzero()))


cdef inline void sum_block(const ColumnStrip* strip, RowBand band, idx row, idx rows, idx c, idx count,
                           real* sums, bint backward) noexcept nogil:
    cdef const Norm* norm = &strip.job.norm
    cdef idx pitch = strip.job.pitch, at = band.offset + row * band.step + c, i
    cdef Affine affine = terms_at(strip.tables + c, pitch)
    cdef vec first = vzero(), second = vzero(), u, v
    for i in range(rows):
        prefetch_far(norm.x + at + ROWS_AT_ONCE * band.step)
        if backward:
            prefetch_far(norm.grad + at + ROWS_AT_ONCE * band.step)
            u, v = vget(norm.grad + at, count), vkeep(apply(vget(norm.x + at, count), &affine), count)
            if strip.job.weight_per_row and norm.weight:
                u = u * vsplat(norm.weight[band.first_row + row + i])
        else:
            u = v = vkeep(centre(vget(norm.x + at, count), &affine), count)
        first, second = first + u, vfma(u, v, second)
        at += band.step
    add_compensated(sums + c, pitch, first)
    add_compensated(sums + 2 * pitch + c, pitch, second)


cdef inline void sum_band(const ColumnStrip* strip, RowBand band, real* sums, bint backward) noexcept nogil:
    cdef idx row, c
    for row from 0 <= row < band.rows by ROWS_AT_ONCE:
        for c from 0 <= c < band.width by LANES:
            if row + ROWS_AT_ONCE <= band.rows and c + LANES <= band.width:
                sum_block(strip, band, row, ROWS_AT_ONCE, c, LANES, sums, backward)
            else:
                sum_block(strip, band, row, min(ROWS_AT_ONCE, band.rows - row), c, band.width - c, sums,
                          backward)


cdef inline outlined sum_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    # Local copies, which the compiler knows that no store changes.
    cdef ColumnStrip strip = (<ColumnStrip*>context)[0]
    cdef Columns job = strip.job[0]
    cdef RowBand bands[2]
    cdef idx part, i
    cdef real* sums
    strip.job = &job
    for part in range(start, stop):
        sums = strip.part_sums + 4 * part * job.pitch
        clear_tables(&strip, sums, 4)
        for i in range(bands_of(&strip, part, bands)):
            if strip.backward:
                sum_band(&strip, bands[i], sums, True)
            else:
                sum_band(&strip, bands[i], sums, False)


cdef inline outlined merge_parts(const ColumnStrip* strip) noexcept nogil:
    """Leaves each column's sums, as in sum_run, in the first part's place."""
    cdef idx pitch = strip.job.pitch, part, c
    cdef real* total = strip.part_sums
    for part in range(1, strip.job.parts):
        for c from 0 <= c < strip.job.fold * strip.columns by LANES:
            add_compensated(total + c, pitch, vload(total + 4 * part * pitch + c))
            add_compensated(total + 2 * pitch + c, pitch, vload(total + (4 * part + 2) * pitch + c))


cdef inline void sum_strip(ColumnStrip* strip, bint backward) noexcept nogil:
    strip.backward = backward
    each_part(sum_parts, strip)
    merge_parts(strip)


cdef inline Sums sums_of(const ColumnStrip* strip, idx first, idx count) noexcept nogil:
    """Returns the sums of adjacent columns, and of their folded copies."""
    cdef Sums sums = Sums(0, 0)
    cdef idx _copy, c
    for _copy in range(strip.job.fold):
        for c in range(first, first + count):
            sums.first += strip.part_sums[c]
            sums.second += strip.part_sums[2 * strip.job.pitch + c]
        first += strip.columns
    return sums


cdef inline outlined sample_columns(const ColumnStrip* strip, real* means) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef idx samples = min(job.rows, SAMPLES), step = (job.rows // samples - 1) | 1, i, c
    cdef vec share = vsplat(1.0 / samples)
    cdef const elem* x
    fill(means, strip.columns, vzero())
    for i in range(samples if job.norm.centred else 0):
        x = job.norm.x + strip.offset + i * step * job.columns
        for c from 0 <= c < strip.columns by LANES:
            vstore(means + c, vfma(vget(x + c, strip.columns - c), share, vload(means + c)))


cdef inline idx channel_of(const ColumnStrip* strip, idx column) noexcept nogil:
    column += strip.first_column
    return column if strip.job.repeat == 1 else column // strip.job.repeat


cdef inline outlined set_normalizing_terms(const ColumnStrip* strip) noexcept nogil:
    cdef idx span = strip.job.span, group, c
    for group in range(strip.columns // span):
        for c in range(group * span, (group + 1) * span):
            set_terms(strip, SCALE, c, affine_terms(&strip.moments[group], 1, 0))


cdef inline outlined start_strip(const ColumnStrip* strip) noexcept nogil:
    """Takes the moments that are given, or else gets ready for a first pass."""
    cdef const Norm* norm = &strip.job.norm
    cdef idx span = strip.job.span, groups = strip.columns // span, group, c
    cdef double mean, share = 1.0 / span
    clear_tables(strip, strip.tables, TABLES)
    if norm.given:
        for group in range(groups):
            strip.moments[group] = given_moments(
                norm, strip.first_group + group if norm.grad else channel_of(strip, group * span))
        return
    sample_columns(strip, strip.part_sums)
    for group in range(groups):
        mean = 0
        for c in range(group * span, (group + 1) * span):
            mean += strip.part_sums[c] * share
        strip.moments[group] = unmeasured(mean)
    set_normalizing_terms(strip)


cdef inline outlined finalize_strip(ColumnStrip* strip) noexcept nogil:
    """Takes the merged sums of the first pass, and makes more passes if any group needs them."""
    cdef const Norm* norm = &strip.job.norm
    cdef idx span = strip.job.span, groups = strip.columns // span, pending = groups, group
    cdef Moments* moments = strip.moments
    while True:
        for group in range(groups):
            if moments[group].passes and finalize(&moments[group], sums_of(strip, group * span, span),
                                                  strip.job.rows * span, norm):
                pending -= 1
                report(&moments[group], norm, strip.first_group + group)
        if not pending:
            return
        set_normalizing_terms(strip)
        sum_strip(strip, False)


cdef inline void measure_strip(ColumnStrip* strip) noexcept nogil:
    start_strip(strip)
    if not strip.job.norm.given:
        sum_strip(strip, False)
        finalize_strip(strip)


cdef inline void plan_strips(Columns* job, idx least_strips) noexcept nogil:
    """A column's sums may depend neither on `least_strips` nor on how many other columns there are."""
    cdef idx widest = clamp(65536 // job.rows, 128, 512) if job.weight_per_row else 512
    cdef idx most = clamp(job.columns // least_strips, 32, widest) if least_strips > 1 else widest
    job.strip_columns = even_share(job.columns // job.span, most // job.span) * job.span
    if job.span == 1:
        job.strip_columns = min(job.columns, round_up(job.strip_columns, LINE_ELEMS))
    job.strips, job.inner_team = ceil_div(job.columns, job.strip_columns), 1
    job.fold = LANES if not job.weight_per_row and job.columns < 4 * LANES and job.rows >= 16 * LANES else 1
    job.pitch = odd_lines(job.fold * job.strip_columns)
    cdef idx rows = job.rows // job.fold
    cdef idx width = widest if job.weight_per_row else job.fold * job.strip_columns
    job.part_rows = round_up(max(ceil_div(rows, MOST_PARTS), GRAIN // 2 // width, 64), ROWS_AT_ONCE)
    job.parts = ceil_div(rows, job.part_rows)
