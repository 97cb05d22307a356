# Bilinear and nearest resize, from tables that give each output row and column its sources.
#
# A thread keeps the two weighted halves, a * (1 - wx) and b * wx, of the last two source rows
# that it read. Output rows are made from those, in the order of operations that the docs promise.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.rows cimport widen, worth_streaming
from fastnorm._native.common.sharing cimport cuts_for, set_light_work
from fastnorm._native.images.sources cimport (
    STRETCH_NUMBERS, Sources, Stretch, fill_tables, is_unchanged, read_stretch, sources_of, table_bytes,
    table_of, table_tasks)
from fastnorm._native.simd.vector cimport (
    IS_HALF, LANES, elem, idx, lane, real, stream_fence, vec, vgather, vgather_near, vget, vload, vput,
    vsplat, vstore, vwrite)
from fastnorm._native.system.job cimport (
    GRAIN, Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of)

cdef enum:
    # Output elements side by side in one task, so that the kept rows stay in the first cache.
    BLOCK_ELEMENTS = 1024
    BLOCK_SOURCES = 8192

cdef struct Resize:
    Scratch space
    Image x, out
    Stretch axes[2]
    Sources rows, columns  # each worker fills them into its own copy
    idx depth  # adjacent channels: 1 for planar images
    bint gathers  # lanes run along the row, since the channels would not fill them
    bint stream
    const Program* program  # may be null
    const View* program_views
    idx block_pixels, band_rows, bands, planes, pitch, source_pitch

cdef struct Block:
    idx first, pixels, first_source, sources
    int spread  # each vector's sources lie within this many vectors: 1, 2, 4, or 0 for more
    bint in_place  # gathers read the image's own rows
    real* source_row
    lane* bases  # for each vector, where its sources start
    lane* before
    lane* after
    real* fraction
    real* kept  # [two rows][before, after][pitch]


cdef inline outlined plan_block(const Resize* job, Block* block, idx first) noexcept nogil:
    cdef const Sources* columns = &job.columns
    cdef idx pixels = min(job.block_pixels, job.out.width - first), last_source = 0, at = 0, x, c, i
    cdef idx widest = 0
    cdef lane base
    block.first, block.pixels, block.first_source = first, pixels, job.x.width
    block.in_place = False
    if not job.gathers:
        return
    for x in range(first, first + pixels):
        block.first_source = min(block.first_source, columns.before[x])
        last_source = max(last_source, columns.after[x])
    block.sources = last_source - block.first_source + 1
    for x in range(first, first + pixels):
        for c in range(job.depth):
            block.before[at] = (columns.before[x] - block.first_source) * job.depth + c
            block.after[at] = (columns.after[x] - block.first_source) * job.depth + c
            block.fraction[at] = columns.fraction[x] if columns.fraction else 0
            at += 1
    for i in range(at, round_up(at, LANES)):
        block.before[i], block.after[i], block.fraction[i] = block.before[at - 1], block.after[at - 1], 0
    for x from 0 <= x < at by LANES:
        for i in range(x, x + LANES):
            widest = max(widest, block.after[i] - block.before[x] // job.depth * job.depth + 1)
    block.spread = 1 if widest <= LANES else 2 if widest <= 2 * LANES else 4 if widest <= 4 * LANES else 0
    cdef idx first_base = -block.first_source * job.depth
    cdef idx last_base = first_base + job.x.width * job.depth - block.spread * LANES
    block.in_place = not IS_HALF and job.x.pixel_step == job.depth and last_base >= first_base
    for x from 0 <= x < at by LANES:
        base = block.before[x] // job.depth * job.depth
        # No vector may be read past the row's end.
        base = block.bases[x // LANES] = min(base, last_base) if block.in_place else base
        for i in range(x, x + LANES):
            block.before[i] -= base
            block.after[i] -= base


cdef inline void gather_row(const Block* block, const real* row, real* to, idx count, idx pitch, int spread,
                            bint blends) noexcept nogil:
    cdef const lane* bases = block.bases
    cdef const lane* before = block.before
    cdef const lane* after = block.after
    cdef const real* fractions = block.fraction
    cdef const real* source
    cdef vec a, b, fraction
    cdef idx at
    for at from 0 <= at < count by LANES:
        source = row + bases[<size_t>at // LANES]
        a = vgather_near(source, before + at, spread) if spread else vgather(source, before + at)
        if blends:
            b = vgather_near(source, after + at, spread) if spread else vgather(source, after + at)
            fraction = vload(fractions + at)
            a = a * (vsplat(1) - fraction)
            vstore(to + pitch + at, b * fraction)
        vstore(to + at, a)


cdef inline void gather_any_row(const Block* block, const real* row, real* to, idx count, idx pitch,
                                bint blends) noexcept nogil:
    if block.spread == 1:
        gather_row(block, row, to, count, pitch, 1, blends)
    elif block.spread == 2:
        gather_row(block, row, to, count, pitch, 2, blends)
    elif block.spread == 4:
        gather_row(block, row, to, count, pitch, 4, blends)
    else:
        gather_row(block, row, to, count, pitch, 0, blends)


cdef inline outlined resample_row(const Resize* job, const Block* block, const elem* row,
                                  real* to) noexcept nogil:
    cdef idx depth = job.depth, step = job.x.pixel_step, pitch = job.pitch, x, c
    cdef bint blends = job.columns.fraction != NULL
    cdef const elem* before
    cdef const elem* after
    cdef vec fraction, rest
    if job.gathers:
        if step == depth:
            widen(block.source_row, row + block.first_source * step, block.sources * depth)
        else:
            for x in range(block.sources):
                widen(block.source_row + x * depth, row + (block.first_source + x) * step, depth)
        gather_any_row(block, block.source_row, to, block.pixels * depth, pitch, blends)
        return
    for x in range(block.first, block.first + block.pixels):
        before, after = row + job.columns.before[x] * step, row + job.columns.after[x] * step
        if blends:
            fraction = vsplat(job.columns.fraction[x])
            rest = vsplat(1) - fraction
            for c from 0 <= c < depth by LANES:
                vstore(to + c, vget(before + c, depth - c) * rest)
                vstore(to + pitch + c, vget(after + c, depth - c) * fraction)
        else:
            widen(to, before, depth)
        to += depth


cdef inline void load_row(const Resize* job, const Block* block, const elem* row, real* to) noexcept nogil:
    if block.in_place:
        gather_any_row(block, <const real*>row + block.first_source * job.depth, to, block.pixels * job.depth,
                       job.pitch, job.columns.fraction != NULL)
    else:
        resample_row(job, block, row, to)


cdef inline vec blend(const real* above, const real* below, idx pitch, vec rest, vec fraction) noexcept nogil:
    return (vload(above) * rest + vload(above + pitch) * rest
            + vload(below) * fraction + vload(below + pitch) * fraction)


cdef inline void blend_rows(elem* out, const real* above, const real* below, idx pitch, idx count,
                            real weight, bint stream) noexcept nogil:
    cdef vec fraction = vsplat(weight), rest = vsplat(1) - fraction
    cdef idx at = 0
    while at + LANES <= count:
        vwrite(out + at, blend(above + at, below + at, pitch, rest, fraction), LANES, stream)
        at += LANES
    if at < count:
        # Overlap the last whole vector if there is one.
        at = max(count - LANES, 0) if not stream else at
        vput(out + at, blend(above + at, below + at, pitch, rest, fraction), count - at)


cdef inline outlined follow_row(const Resize* job, idx n, idx channel, idx y, idx x,
                                idx pixels) noexcept nogil:
    cdef idx[4] first = [n, channel, y, x]
    cdef idx[4] counts = [1, job.depth, 1, pixels]
    job.program.over_box(job.program, job.program_views, first, counts)


cdef inline outlined resize_band(const Resize* job, const Block* block, idx plane, idx top) noexcept nogil:
    cdef idx planes_per_image = job.planes // job.x.batch
    cdef idx n = plane // planes_per_image, channel = plane % planes_per_image, y, x, at
    cdef const elem* source = address(&job.x, n, channel, 0, 0)
    cdef bint stream = job.stream
    cdef idx pitch = job.pitch, row_step = job.out.row_step, pixel_step = job.out.pixel_step
    cdef idx runs = 1 if pixel_step == job.depth else block.pixels, count = block.pixels * job.depth // runs
    cdef Sources rows = job.rows
    cdef real* above = block.kept
    cdef real* below = block.kept + 2 * pitch
    cdef const real* lower
    cdef idx above_row = -1, below_row = -1
    cdef elem* out = address(&job.out, n, channel, top, block.first)
    for y in range(top, min(top + job.band_rows, job.out.height)):
        if rows.before[y] == below_row:
            above, below, above_row, below_row = below, above, below_row, -1
        elif rows.before[y] != above_row:
            above_row = rows.before[y]
            load_row(job, block, source + above_row * job.x.row_step, above)
        if rows.after[y] != below_row and rows.after[y] != above_row:
            below_row = rows.after[y]
            load_row(job, block, source + below_row * job.x.row_step, below)
        lower = above if rows.after[y] == above_row else below
        for x in range(runs):
            if rows.fraction:
                blend_rows(out + x * pixel_step, above + x * count, lower + x * count, pitch, count,
                           rows.fraction[y], stream)
            else:
                for at from 0 <= at < count by LANES:
                    vwrite(out + x * pixel_step + at, vload(above + x * count + at), count - at, stream)
        if job.program:
            follow_row(job, n, channel, y, block.first, block.pixels)
        out += row_step


cdef inline Block* block_of(const Resize* job, int thread) noexcept nogil:
    return <Block*>(<real*>scratch_of(&job.space, thread) + 8 * job.pitch + job.source_pitch)


cdef inline outlined tables_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Resize* job = <Resize*>context
    cdef int thread
    fill_tables(&job.space, job.axes, start, stop, table_tasks(job.axes))
    for thread in range(job.space.team if start == 0 else 0):
        block_of(job, thread).first = -1


cdef inline outlined resize_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef Resize own = (<Resize*>context)[0]
    cdef const Resize* job = &own
    own.rows, own.columns = table_of(&job.space, job.axes, 0, 0), table_of(&job.space, job.axes, 1, 0)
    cdef real* memory = <real*>scratch_of(&job.space, thread)
    cdef idx pitch = job.pitch, per_block = job.planes * job.bands, task, first
    cdef Block* block = block_of(job, thread)
    block.kept, block.fraction = memory, memory + 4 * pitch
    block.before, block.after = <lane*>(memory + 5 * pitch), <lane*>(memory + 6 * pitch)
    block.bases, block.source_row = <lane*>(memory + 7 * pitch), memory + 8 * pitch
    for task in range(start, stop):
        first = task // per_block * job.block_pixels
        if first != block.first:
            plan_block(job, block, first)
        resize_band(job, block, task % per_block // job.bands, task % job.bands * job.band_rows)
    if job.stream:
        stream_fence()


cdef inline outlined copy_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """A task is a row. Unlike a blend, this leaves an infinity or a NaN in its own pixel."""
    cdef const Resize* job = <Resize*>context
    cdef idx per_image = job.planes // job.x.batch, width = job.x.width, task, plane, y, x
    cdef idx pixels = width if job.x.pixel_step == job.out.pixel_step == job.depth else 1
    for task in range(start, stop):
        plane, y = task // job.x.height, task % job.x.height
        for x from 0 <= x < width by pixels:
            memcpy(address(&job.out, plane // per_image, plane % per_image, y, x),
                   address(&job.x, plane // per_image, plane % per_image, y, x),
                   pixels * job.depth * sizeof(elem))
        if job.program:
            follow_row(job, plane // per_image, plane % per_image, y, 0, width)


cdef inline idx widest_source_span(const Stretch* axis, idx block_pixels) noexcept nogil:
    """The tables never decrease, so a block's ends bound its sources."""
    cdef idx widest = 0, x, last
    if block_pixels >= axis.size and axis.length <= BLOCK_SOURCES:
        return axis.length
    for x from 0 <= x < axis.size by block_pixels:
        last = min(x + block_pixels, axis.size) - 1
        widest = max(widest, sources_of(axis, last)[1] - sources_of(axis, x)[0] + 1)
    return widest


cdef inline void plan_resize(Resize* job, const Call* call, int team) noexcept nogil:
    cdef Image x = job.x, out = job.out
    job.gathers = job.depth < LANES
    job.block_pixels = max(BLOCK_ELEMENTS // job.depth, 1)
    if job.gathers:
        job.block_pixels = clamp(BLOCK_SOURCES * out.width // (x.width * job.depth), 1, job.block_pixels)
    job.block_pixels = even_share(out.width, job.block_pixels)
    if job.gathers and job.block_pixels > 16:
        job.block_pixels = round_up(job.block_pixels, 16)
    job.pitch = (ceil_div(job.block_pixels * job.depth + LANES, 16) | 1) * 16
    job.source_pitch = 0
    if job.gathers:
        job.source_pitch = round_up(widest_source_span(&job.axes[1], job.block_pixels) * job.depth
                                    + 4 * LANES, 16)
    cdef idx block_elements = min(job.block_pixels, out.width) * job.depth
    cdef idx strips = ceil_div(out.width, job.block_pixels) * job.planes
    # Each band reads its first source rows again.
    cdef idx rows = max(ceil_div(out.height, cuts_for(strips, team)), 8)
    job.band_rows = even_share(out.height, min(2 * GRAIN // block_elements, rows))
    job.bands = ceil_div(out.height, job.band_rows)
    job.stream = not job.program and worth_streaming(
        call, out.data, size_of(&out),
        out.batch_step | out.row_step | job.block_pixels * out.pixel_step
        | (out.channel_step if x.planar else 0 if out.pixel_step == job.depth else out.pixel_step))


cdef inline outlined bind_resize(const Call* call, Job* job) noexcept nogil:
    """The views are x and the result. After the two stretches, a number says whether they are planar."""
    cdef Resize* resize = <Resize*>job.arguments
    cdef bint planar = call.numbers[2 * STRETCH_NUMBERS]
    cdef Image x = image_of(&call.views[0], planar), out = image_of(&call.views[1], planar)
    read_stretch(&resize.axes[0], call, 0)
    read_stretch(&resize.axes[1], call, 1)
    resize.x, resize.out, resize.depth = x, out, 1 if planar else x.channels
    resize.program, resize.program_views = call.program, call.program_views
    resize.planes = x.batch * x.channels if planar else x.batch
    set_light_work(job, call, size_of(&out) + min(size_of(&x), 4 * size_of(&out)))
    if is_unchanged(&resize.axes[0]) and is_unchanged(&resize.axes[1]):
        add_phase(job, copy_worker, resize.planes * x.height, GRAIN // (x.width * resize.depth))
        return
    plan_resize(resize, call, job.team)
    job.shared_bytes = table_bytes(resize.axes)
    job.thread_bytes = (8 * resize.pitch + resize.source_pitch) * sizeof(real) + sizeof(Block)
    add_phase(job, tables_worker, table_tasks(resize.axes), 1)
    add_phase(job, resize_worker, ceil_div(out.width, resize.block_pixels) * resize.planes * resize.bands,
              GRAIN // (min(resize.block_pixels, out.width) * resize.depth * resize.band_rows))
