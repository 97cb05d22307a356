# Bilinear and nearest resize, from tables that give each output row and column its sources.

from libc.string cimport memcpy

from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.image cimport Image, address, image_of, size_of
from fastnorm._native.common.rows cimport widen, worth_streaming
from fastnorm._native.common.sharing cimport cuts_for, set_light_work
from fastnorm._native.resize.bilinear_rows cimport (
    EXACT, NEAREST, SUMMED, Blending, LaneSources, OutputRows, blend_gathered, blend_pixels, enlarge_band,
    gather_row, permute_rows)
from fastnorm._native.resize.coordinates cimport (
    AxisMap, Sources, fill_tables, is_unchanged, resolve_axis, sources_of, table_bytes, table_of, table_tasks)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Program, Scratch, View, add_phase, outlined, scratch_of)
from fastnorm._native.simd.pairs cimport PERMUTES
from fastnorm._native.simd.vector cimport IS_HALF, LANES, elem, idx, lane, real, stream_fence
from fastnorm.executor.signatures.resize cimport BilinearCall, read_bilinear_call

cdef enum:
    # Output elements side by side in one task, so that their tables stay in the first cache.
    BLOCK_ELEMENTS = 1024
    BLOCK_SOURCES = 8192
    BAND_ELEMENTS = 4096
    CHANNEL_BLOCK_ELEMENTS = 4096
    # Rows that are written side by side. A processor combines the streamed writes of only a few.
    MOST_ROWS = 4

cdef struct Resize:
    Scratch space
    Image x, out
    AxisMap slices
    AxisMap axes[2]
    Sources rows, columns  # each worker fills them into its own copy
    idx depth  # adjacent channels: 1 for planar images
    bint gathers  # lanes run along the row, since the channels would not fill them
    Blending blends
    bint stream
    const Program* program  # may be null
    const View* program_views
    idx block_pixels, band_rows, bands, planes, pitch, source_pitch

cdef struct ColumnBlock:
    idx first, pixels, first_source, sources
    LaneSources lanes
    real* source_row
    # Where no permutation reaches the sources, the last two rows that were gathered are kept.
    real* kept[2]
    const elem* kept_rows[2]


cdef inline idx source_image(const Resize* job, idx n) noexcept nogil:
    """Each slice of a volume is an image of the batch, and is resized from its nearest slice."""
    if job.x.depth == job.out.depth == 1:
        return n
    return n // job.out.depth * job.x.depth + sources_of(&job.slices, n % job.out.depth)[0]


cdef inline int spread_of(const Resize* job, idx widest) noexcept nogil:
    """Permuting several narrow vectors is no quicker than gathering."""
    cdef int spread = 1 if widest <= LANES else 2 if widest <= 2 * LANES else 4
    cdef bint fits = spread == 1 or (LANES >= 8 and widest <= spread * LANES <= job.x.width * job.depth)
    return spread if PERMUTES and fits and job.x.pixel_step == job.out.pixel_step == job.depth else 0


cdef inline outlined plan_block(const Resize* job, ColumnBlock* block, idx first) noexcept nogil:
    cdef const Sources* columns = &job.columns
    cdef LaneSources* lanes = &block.lanes
    cdef idx pixels = min(job.block_pixels, job.out.width - first), depth = job.depth, at = 0, x, c, i
    cdef idx widest = 0
    cdef lane base
    block.first, block.pixels, block.first_source = first, pixels, columns.before[first]
    if not job.gathers:
        return
    block.sources = columns.after[first + pixels - 1] - block.first_source + 1
    for x in range(first, first + pixels):
        for c in range(depth):
            lanes.before[at] = (columns.before[x] - block.first_source) * depth + c
            lanes.after[at] = (columns.after[x] - block.first_source) * depth + c
            lanes.fraction[at] = columns.fraction[x] if columns.fraction else 0
            at += 1
    lanes.adjoining = 0
    while lanes.adjoining < at and lanes.after[lanes.adjoining] == lanes.before[lanes.adjoining] + 1:
        lanes.adjoining += 1
    for i in range(at, round_up(at, LANES)):
        lanes.before[i], lanes.after[i], lanes.fraction[i] = lanes.before[at - 1], lanes.after[at - 1], 0
    for x from 0 <= x < at by LANES:
        base = lanes.bases[x // LANES] = lanes.before[x] // depth * depth
        for i in range(x, x + LANES):
            widest = max(widest, lanes.after[i] - base + 1)
    lanes.spread, lanes.readable = spread_of(job, widest), min(job.x.width * depth, LANES)
    # No vector may be read past the row's end.
    cdef idx last_base = (job.x.width - block.first_source) * depth - lanes.spread * lanes.readable
    for x from 0 <= x < at by LANES:
        base = lanes.bases[x // LANES] = min(lanes.bases[x // LANES], last_base)
        for i in range(x, x + LANES):
            lanes.before[i] -= base
            lanes.after[i] -= base


cdef inline outlined keep_row(const Resize* job, ColumnBlock* block, const elem* row,
                              int slot) noexcept nogil:
    cdef idx depth = job.depth, step = job.x.pixel_step, x
    cdef const real* source = block.source_row
    if step != depth:
        for x in range(block.sources):
            widen(block.source_row + x * depth, row + x * step, depth)
    elif IS_HALF:
        widen(block.source_row, row, block.sources * depth)
    else:
        source = <const real*>row
    gather_row(block.kept[slot], job.pitch, source, block.lanes, block.pixels * depth, job.blends)
    block.kept_rows[slot] = row


cdef inline void write_gathered(const Resize* job, ColumnBlock* block, OutputRows to,
                                Blending blends) noexcept nogil:
    cdef idx elements = block.pixels * job.depth, first
    cdef idx run = elements if job.out.pixel_step == job.depth else job.depth
    cdef int above = to.above == block.kept_rows[1], below = above if to.below == to.above else 1 - above
    if to.above != block.kept_rows[above]:
        keep_row(job, block, to.above, above)
    if to.below != block.kept_rows[below]:
        keep_row(job, block, to.below, below)
    for first from 0 <= first < elements by run:
        blend_gathered(to, block.kept[above], block.kept[below], job.pitch, first, run, blends)
        to.out += job.out.pixel_step


cdef inline outlined run_epilogue(const Resize* job, idx n, idx channel, idx y, idx rows, idx x,
                                  idx pixels) noexcept nogil:
    cdef idx[4] first = [n, channel, y, x]
    cdef idx[4] counts = [1, job.depth, rows, pixels]
    job.program.over_box(job.program, job.program_views, first, counts)


cdef inline void write_band(const Resize* job, ColumnBlock* block, idx plane, idx top, int spread,
                            Blending blends) noexcept nogil:
    """A `spread` below zero means that the lanes run along the channels."""
    cdef idx planes_per_image = job.planes // job.out.batch, bottom = min(top + job.band_rows, job.out.height)
    cdef idx n = plane // planes_per_image, channel = plane % planes_per_image, y = top, end
    cdef const elem* source = address(&job.x, source_image(job, n), channel, 0,
                                      block.first_source if spread >= 0 else 0)
    cdef Sources rows = job.rows
    cdef Sources columns = table_of(&job.space, job.axes, 1, block.first)
    cdef idx step = job.x.row_step, elements = block.pixels * job.depth
    cdef LaneSources lanes = block.lanes
    cdef OutputRows to
    to.out, to.row_step = address(&job.out, n, channel, top, block.first), job.out.row_step
    to.stream = job.stream
    if spread == 1 and job.out.height > job.x.height:
        to.above, to.rows = source, bottom - top
        enlarge_band(to, table_of(&job.space, job.axes, 0, top), step, lanes, elements, blends)
        if job.program:
            run_epilogue(job, n, channel, top, to.rows, block.first, block.pixels)
        return
    while y < bottom:
        end = y + 1
        while end < bottom and rows.before[end] == rows.before[y] and end - y < MOST_ROWS:
            end += 1
        to.above, to.below = source + rows.before[y] * step, source + rows.after[y] * step
        to.rows, to.fractions = end - y, rows.fraction + y if blends else NULL
        if spread > 0:
            permute_rows(to, lanes, elements, spread, blends)
        elif spread == 0:
            write_gathered(job, block, to, blends)
        else:
            blend_pixels(to, columns, block.pixels, job.depth, job.x.pixel_step, job.out.pixel_step, blends)
        if job.program:
            run_epilogue(job, n, channel, y, to.rows, block.first, block.pixels)
        y, to.out = end, to.out + to.rows * to.row_step


cdef inline void write_any_band(const Resize* job, ColumnBlock* block, idx plane, idx top,
                                Blending blends) noexcept nogil:
    if not job.gathers:
        write_band(job, block, plane, top, -1, blends)
    elif not PERMUTES or block.lanes.spread == 0:
        block.kept_rows[0] = block.kept_rows[1] = NULL
        write_band(job, block, plane, top, 0, blends)
    elif LANES < 8 or block.lanes.spread == 1:
        write_band(job, block, plane, top, 1, blends)
    elif block.lanes.spread == 2:
        write_band(job, block, plane, top, 2, blends)
    else:
        write_band(job, block, plane, top, 4, blends)


cdef inline outlined resize_band(const Resize* job, ColumnBlock* block, idx plane, idx top) noexcept nogil:
    if job.blends == EXACT:
        write_any_band(job, block, plane, top, EXACT)
    elif job.blends == SUMMED:
        write_any_band(job, block, plane, top, SUMMED)
    else:
        write_any_band(job, block, plane, top, NEAREST)


cdef inline ColumnBlock* block_of(const Resize* job, int thread) noexcept nogil:
    return <ColumnBlock*>(<real*>scratch_of(&job.space, thread) + 8 * job.pitch + job.source_pitch)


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
    cdef ColumnBlock* block = block_of(job, thread)
    block.kept[0], block.kept[1], block.lanes.fraction = memory, memory + 2 * pitch, memory + 4 * pitch
    block.lanes.before, block.lanes.after = <lane*>(memory + 5 * pitch), <lane*>(memory + 6 * pitch)
    block.lanes.bases, block.source_row = <lane*>(memory + 7 * pitch), memory + 8 * pitch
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
    cdef idx per_image = job.planes // job.out.batch, width = job.x.width, task, plane, n, y, x
    cdef idx pixels = width if job.x.pixel_step == job.out.pixel_step == job.depth else 1
    for task in range(start, stop):
        plane, y = task // job.x.height, task % job.x.height
        n = source_image(job, plane // per_image)
        for x from 0 <= x < width by pixels:
            memcpy(address(&job.out, plane // per_image, plane % per_image, y, x),
                   address(&job.x, n, plane % per_image, y, x),
                   pixels * job.depth * sizeof(elem))
        if job.program:
            run_epilogue(job, plane // per_image, plane % per_image, y, 1, 0, width)


cdef inline idx widest_source_span(const AxisMap* axis, idx block_pixels) noexcept nogil:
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
    job.block_pixels = max(CHANNEL_BLOCK_ELEMENTS // job.depth, 1)
    if job.gathers:
        job.block_pixels = clamp(BLOCK_SOURCES * out.width // (x.width * job.depth), 1,
                                 BLOCK_ELEMENTS // job.depth)
    job.block_pixels = even_share(out.width, job.block_pixels)
    if job.gathers and job.block_pixels > 16:
        job.block_pixels = round_up(job.block_pixels, 16)
    job.pitch = job.source_pitch = 0
    if job.gathers:
        job.pitch = odd_lines(job.block_pixels * job.depth + LANES)
        job.source_pitch = round_up(widest_source_span(&job.axes[1], job.block_pixels) * job.depth
                                    + 4 * LANES, 16)
    cdef idx block_elements = min(job.block_pixels, out.width) * job.depth
    cdef idx strips = ceil_div(out.width, job.block_pixels) * job.planes
    # Each band reads its first source rows again.
    cdef idx rows = max(ceil_div(out.height, cuts_for(strips, team)), 8)
    # Where it is written in strips, a band stays in the first cache.
    cdef idx band_elements = BAND_ELEMENTS if job.gathers and out.height > x.height else 2 * GRAIN
    job.band_rows = even_share(out.height, min(max(band_elements // block_elements, 8), rows))
    job.bands = ceil_div(out.height, job.band_rows)
    job.stream = not job.program and worth_streaming(
        call, out.data, size_of(&out),
        out.batch_step | out.gap | out.row_step | job.block_pixels * out.pixel_step
        | (out.channel_step if x.planar else 0 if out.pixel_step == job.depth else out.pixel_step))


cdef inline outlined bind_resize(const Call* call, Job* job) noexcept nogil:
    cdef Resize* resize = <Resize*>job.arguments
    cdef BilinearCall arguments = read_bilinear_call(call)
    cdef bint planar = arguments.planar
    cdef Image x = image_of(arguments.x, planar), out = image_of(arguments.out, planar)
    resolve_axis(&resize.slices, &arguments.slices)
    resolve_axis(&resize.axes[0], &arguments.rows)
    resolve_axis(&resize.axes[1], &arguments.columns)
    resize.x, resize.out, resize.depth = x, out, 1 if planar else x.channels
    resize.blends = NEAREST if resize.axes[1].nearest else EXACT if resize.axes[1].corners else SUMMED
    resize.program, resize.program_views = call.program, call.program_views
    resize.planes = out.batch * out.channels if planar else out.batch
    set_light_work(job, call, size_of(&out) + min(size_of(&x), 4 * size_of(&out)))
    if is_unchanged(&resize.axes[0]) and is_unchanged(&resize.axes[1]):
        add_phase(job, copy_worker, resize.planes * x.height, GRAIN // (x.width * resize.depth))
        return
    plan_resize(resize, call, job.team)
    job.shared_bytes = table_bytes(resize.axes)
    job.thread_bytes = (8 * resize.pitch + resize.source_pitch) * sizeof(real) + sizeof(ColumnBlock)
    add_phase(job, tables_worker, table_tasks(resize.axes), 1)
    add_phase(job, resize_worker, ceil_div(out.width, resize.block_pixels) * resize.planes * resize.bands,
              GRAIN // (min(resize.block_pixels, out.width) * resize.depth * resize.band_rows))
