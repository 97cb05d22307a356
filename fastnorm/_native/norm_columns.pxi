# Norms whose groups are columns of matrices: channels-last arrays, and norms over an inner axis.
#
# The array is [outer][row][column], and `span` adjacent columns make a group. A thread takes a
# strip of columns, lanes across them. Its rows are cut into parts, whose sums are merged in a
# fixed order. Narrow matrices are folded, several rows to one, to fill the lanes.

cdef enum:
    ROWS_AT_ONCE = 8
    MOST_PARTS = 64
    # A strip's tables, each with a value for every column: the four terms of an Affine, then
    # what the backward pass adds.
    SCALE = 0, SHIFT, GAIN, OFFSET, WEIGHT, MEAN, MEAN_PRODUCT, RSTD, TABLES

cdef struct Columns:
    Norm norm
    idx outer, rows, columns, span
    # The weights run down the rows, or else `repeat` adjacent columns share one.
    bint down_rows
    idx repeat
    idx strip_columns, strips, fold, pitch, parts, part_rows, slab_strips
    int inner_team
    Scratch space

cdef struct Strip:
    const Columns* job
    idx offset, first_group, first_column, columns
    real* tables  # [table][pitch]
    real* part_sums  # [part][first, its error, second, its error][pitch]
    Moments* moments
    real* slab_sums
    bint backward

# Folded rows of a strip.
cdef struct Band:
    idx offset, first_row, rows, width, step


cdef inline idx strip_bytes(const Columns* job) noexcept nogil:
    cdef idx tables = (TABLES + 4 * job.parts) * job.pitch * sizeof(real)
    return tables + job.strip_columns // job.span * sizeof(Moments)


cdef Strip strip_at(const Columns* job, idx index, int thread) noexcept nogil:
    cdef idx first = index % job.strips * job.strip_columns
    cdef real* tables = <real*>scratch_of(&job.space, thread)
    cdef real* part_sums = tables + TABLES * job.pitch
    cdef idx matrix = index // job.strips
    return Strip(job, matrix * job.rows * job.columns + first, (matrix * job.columns + first) // job.span,
                 first,
                 min(job.strip_columns, job.columns - first), tables, part_sums,
                 <Moments*>(part_sums + 4 * job.parts * job.pitch), NULL, False)


cdef inline int bands_of(const Strip* strip, idx part, Band* bands) noexcept nogil:
    """A part's whole folded rows and, for the last part, the rows left over from folding."""
    cdef const Columns* job = strip.job
    cdef idx step = job.fold * job.columns, rows = job.rows // job.fold, first = part * job.part_rows
    bands[0] = Band(strip.offset + first * step, first, min(job.part_rows, rows - first),
                    job.fold * strip.columns, step)
    bands[1] = Band(strip.offset + rows * step, rows, 1, job.rows % job.fold * strip.columns, step)
    return 2 if part == job.parts - 1 and bands[1].width else 1


cdef inline void each_part(Worker worker, Strip* strip) noexcept nogil:
    run(worker, strip, strip.job.parts, 1, strip.job.inner_team)


cdef inline void set_terms(const Strip* strip, int table, idx column,
                           (real, real, real, real) terms) noexcept nogil:
    cdef idx pitch = strip.job.pitch, _copy
    cdef real* at = strip.tables + table * pitch + column
    for _copy in range(strip.job.fold):
        at[0], at[pitch], at[2 * pitch], at[3 * pitch] = terms
        at += strip.columns


cdef inline Affine terms_at(const real* tables, idx pitch) noexcept nogil:
    return Affine(vload(tables), vload(tables + pitch), vload(tables + 2 * pitch), vload(tables + 3 * pitch))


cdef inline void add_compensated(real* sum, idx pitch, vec value) noexcept nogil:
    """Kahan's summation; the running error is kept `pitch` after the sum."""
    cdef vec before = vload(sum), term = value - vload(sum + pitch), after = before + term
    vstore(sum, after)
    # An infinite sum has no error to carry.
    vstore(sum + pitch, vless(vabs(after), vsplat(INFINITY), (after - before) - term, vzero()))


cdef inline void sum_block(const Strip* strip, Band band, idx row, idx rows, idx c, idx count, real* sums,
                           bint backward) noexcept nogil:
    cdef const Norm* norm = &strip.job.norm
    cdef idx pitch = strip.job.pitch, at = band.offset + row * band.step + c, i
    cdef Affine map = terms_at(strip.tables + c, pitch)
    cdef vec first = vzero(), second = vzero(), u, v
    for i in range(rows):
        prefetch_far(norm.x + at + ROWS_AT_ONCE * band.step)
        if backward:
            prefetch_far(norm.grad + at + ROWS_AT_ONCE * band.step)
            u, v = vget(norm.grad + at, count), vkeep(apply(vget(norm.x + at, count), &map), count)
            if strip.job.down_rows and norm.weight:
                u = u * vsplat(norm.weight[band.first_row + row + i])
        else:
            u = v = vkeep(centre(vget(norm.x + at, count), &map), count)
        first, second = first + u, vfma(u, v, second)
        at += band.step
    add_compensated(sums + c, pitch, first)
    add_compensated(sums + 2 * pitch + c, pitch, second)


cdef inline void sum_band(const Strip* strip, Band band, real* sums, bint backward) noexcept nogil:
    cdef idx row, c
    for row from 0 <= row < band.rows by ROWS_AT_ONCE:
        for c from 0 <= c < band.width by LANES:
            if row + ROWS_AT_ONCE <= band.rows and c + LANES <= band.width:
                sum_block(strip, band, row, ROWS_AT_ONCE, c, LANES, sums, backward)
            else:
                sum_block(strip, band, row, min(ROWS_AT_ONCE, band.rows - row), c, band.width - c, sums,
                          backward)


cdef void sum_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    # Local copies, which the compiler knows that no store changes.
    cdef Strip strip = (<Strip*>context)[0]
    cdef Columns job = strip.job[0]
    cdef Band bands[2]
    cdef idx part, i
    cdef real* sums
    strip.job = &job
    for part in range(start, stop):
        sums = strip.part_sums + 4 * part * job.pitch
        fill(sums, 4 * job.pitch, vzero())
        for i in range(bands_of(&strip, part, bands)):
            if strip.backward:
                sum_band(&strip, bands[i], sums, True)
            else:
                sum_band(&strip, bands[i], sums, False)


cdef void sum_columns(Strip* strip, bint backward) noexcept nogil:
    """Leave each column's sums, as in sum_run, in the first part's place."""
    cdef idx pitch = strip.job.pitch, part, c
    cdef real* total = strip.part_sums
    strip.backward = backward
    each_part(sum_parts, strip)
    for part in range(1, strip.job.parts):
        for c from 0 <= c < strip.job.fold * strip.columns by LANES:
            add_compensated(total + c, pitch, vload(total + 4 * part * pitch + c))
            add_compensated(total + 2 * pitch + c, pitch, vload(total + (4 * part + 2) * pitch + c))


cdef inline Sums sums_of(const Strip* strip, idx first, idx count) noexcept nogil:
    """The sums of adjacent columns, and of their folded copies."""
    cdef Sums sums = Sums(0, 0)
    cdef idx _copy, c
    for _copy in range(strip.job.fold):
        for c in range(first, first + count):
            sums.first += strip.part_sums[c]
            sums.second += strip.part_sums[2 * strip.job.pitch + c]
        first += strip.columns
    return sums


cdef void sample_columns(const Strip* strip, real* means) noexcept nogil:
    cdef const Columns* job = strip.job
    cdef idx samples = min(job.rows, SAMPLES), step = (job.rows // samples - 1) | 1, i, c
    cdef vec share = vsplat(1.0 / samples)
    cdef const elem* x
    fill(means, strip.columns, vzero())
    for i in range(samples if job.norm.centred else 0):
        x = job.norm.x + strip.offset + i * step * job.columns
        for c from 0 <= c < strip.columns by LANES:
            vstore(means + c, vfma(vget(x + c, strip.columns - c), share, vload(means + c)))


cdef inline idx channel_of(const Strip* strip, idx column) noexcept nogil:
    column += strip.first_column
    return column if strip.job.repeat == 1 else column // strip.job.repeat


cdef void set_normalizing_terms(const Strip* strip) noexcept nogil:
    cdef idx span = strip.job.span, group, c
    for group in range(strip.columns // span):
        for c in range(group * span, (group + 1) * span):
            set_terms(strip, SCALE, c, affine_terms(&strip.moments[group], 1, 0))


cdef void measure_strip(Strip* strip) noexcept nogil:
    cdef const Norm* norm = &strip.job.norm
    cdef idx span = strip.job.span, groups = strip.columns // span, unsettled = groups, group, c
    cdef Moments* m = strip.moments
    cdef double mean, share = 1.0 / span
    fill(strip.tables, TABLES * strip.job.pitch, vzero())
    if norm.given:
        for group in range(groups):
            m[group] = given_moments(norm, channel_of(strip, group * span))
        return
    sample_columns(strip, strip.part_sums)
    for group in range(groups):
        mean = 0
        for c in range(group * span, (group + 1) * span):
            mean += strip.part_sums[c] * share
        m[group] = unmeasured(mean)
    while unsettled:
        set_normalizing_terms(strip)
        sum_columns(strip, False)
        for group in range(groups):
            if m[group].passes and settle(&m[group], sums_of(strip, group * span, span),
                                          strip.job.rows * span, norm):
                unsettled -= 1
                report(&m[group], norm, strip.first_group + group)


cdef inline void write_band(const Strip* strip, Band band, bint down_rows, bint divides) noexcept nogil:
    cdef Norm norm = strip.job.norm
    cdef const real* tables = strip.tables
    cdef idx pitch = strip.job.pitch, row, c, at
    cdef vec weight, bias, value
    cdef Affine map
    for row in range(band.rows):
        at = band.offset + row * band.step
        if down_rows:
            weight = vsplat(weight_of(&norm, band.first_row + row))
            bias = vsplat(bias_of(&norm, band.first_row + row))
        for c from 0 <= c < band.width by LANES:
            map, value = terms_at(tables + c, pitch), vget(norm.x + at + c, band.width - c)
            value = divide_exactly(value, &map) if divides else apply(value, &map)
            value = vfma(value, weight, bias) if down_rows else activate(value, norm.activation)
            vwrite(norm.out + at + c, value, band.width - c, norm.stream)


cdef void write_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Strip* strip = <Strip*>context
    cdef Band bands[2]
    cdef idx part, i
    for part in range(start, stop):
        for i in range(bands_of(strip, part, bands)):
            if strip.job.down_rows:
                write_band(strip, bands[i], True, False)
            elif strip.job.norm.divides:
                write_band(strip, bands[i], False, True)
            else:
                write_band(strip, bands[i], False, False)
    if strip.job.norm.stream:
        stream_fence()


cdef void forward_strips(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const Columns* job = <Columns*>context
    cdef Strip strip
    cdef idx index, group, c
    for index in range(start, stop):
        strip = strip_at(job, index, thread)
        measure_strip(&strip)
        if job.down_rows:
            set_normalizing_terms(&strip)
        else:
            for group in range(strip.columns // job.span):
                for c in range(group * job.span, (group + 1) * job.span):
                    set_terms(&strip, SCALE, c,
                              channel_terms(&strip.moments[group], &job.norm, channel_of(&strip, c)))
        each_part(write_parts, &strip)


cdef void plan_strips(Columns* job) noexcept nogil:
    """Nothing here may depend on the thread count, nor a column's sums on how many others there are."""
    cdef idx widest = clamp(65536 // job.rows, 128, 512) if job.down_rows else 512
    job.strip_columns = even_share(job.columns // job.span, widest // job.span) * job.span
    if job.span == 1:
        job.strip_columns = min(job.columns, round_up(job.strip_columns, LINE_ELEMS))
    job.strips = ceil_div(job.columns, job.strip_columns)
    job.fold = LANES if not job.down_rows and job.columns < 4 * LANES and job.rows >= 16 * LANES else 1
    job.pitch = (ceil_div(job.fold * job.strip_columns, 16) | 1) * 16
    cdef idx rows = job.rows // job.fold, width = widest if job.down_rows else job.fold * job.strip_columns
    job.part_rows = round_up(max(ceil_div(rows, MOST_PARTS), 2 * GRAIN // width, 64), ROWS_AT_ONCE)
    job.parts = ceil_div(rows, job.part_rows)


cdef void share_out_strips(Columns* job, Worker worker, idx units) except *:
    cdef idx elements = job.outer * job.rows * job.columns
    cdef int team = team_for(elements * (2 if job.norm.grad or job.norm.activation.kind > LEAKY_RELU else 1))
    job.inner_team = team_inside(units, job.parts, team)
    if job.inner_team > 1:
        team = 1
    job.norm.stream = job.norm.out != job.norm.x and worth_streaming(
        job.norm.out, elements, job.columns | job.strip_columns)
    _memory = reserve(&job.space, strip_bytes(job), team)
    with nogil:
        run(worker, job, units, GRAIN * units // elements, team)
