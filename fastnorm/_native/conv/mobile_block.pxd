# A depthwise convolution with a 1x1 layer before it, after it, both or neither, on channels-last floats.
#
# A task makes a few rows of a strip. For each panel of channels in turn, it expands (or copies) the input's
# rows into that panel's ring and convolves them from there. Then it projects all the channels. The rings
# outlast the task, so a thread that goes on down the strip expands no row twice.
#
# Where two threads' rows meet, both expand the few between them. If that would cost too much, the threads
# share out the channels instead, and project in a second phase.

from fastnorm._native.common.activation cimport IDENTITY, Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, odd_lines, round_up
from fastnorm._native.common.cutting cimport REMEMBERING, Cut, Extent, forget_blocks, refine_cut, split_range
from fastnorm._native.common.image cimport Image, address, image_of
from fastnorm._native.common.product cimport (
    BLOCK_VECTORS, CHUNK, MOST_TERMS, NO_TAPS, PANEL, Multiply, Product)
from fastnorm._native.common.window cimport Window, origin, reach
from fastnorm._native.conv.activations cimport activate_in_place, is_smooth
from fastnorm._native.conv.block_rows cimport Layer, average_row, copy_panels, rescale, rescales
from fastnorm._native.conv.depthwise_ring cimport RingRow, convolve_ring
from fastnorm._native.conv.depthwise_runs cimport RUN, WIDEST_WINDOW
from fastnorm._native.conv.direct cimport spans_rows
from fastnorm._native.conv.output cimport ConvOutput, emit_pixels, epilogue_on_box, residual_at
from fastnorm._native.conv.patch cimport list_rows
from fastnorm._native.conv.shallow cimport Shallow, is_shallow, write_plain
from fastnorm._native.runtime.job cimport Call, Job, Scratch, add_phase, outlined, scratch_of, set_work
from fastnorm._native.simd.vector cimport LANES, elem, idx, real, vec
from fastnorm.executor.signatures.convolution cimport BlockCall, BlockLayer, read_block_call

cdef enum:
    # A product of fewer pixels would have too many short blocks.
    FEWEST_EXPANDED = 84
    # A plane of so few pixels goes into the ring whole.
    SMALL_PLANE = 320
    # Passing a value on through memory costs about as much as so many multiply-adds.
    PASSING_COST = 16
    SHORTEST_BAND = 14
    NARROWEST_STRIP = 56
    WIDEST_STRIP = 126

cdef struct MobileBlock:
    Scratch space
    Image x
    Image row_means  # may be null
    ConvOutput stage
    Layer expand, depthwise, project
    Window down, across
    Multiply multiply
    bint projects_later  # in a second phase, so that the whole image waits in the shared scratch
    idx channels  # of the depthwise layer
    idx bands  # of an image's rows, so that a thread keeps to the rows that it had in the layer before
    idx splits, strips, steps  # the tasks of a band: along its channels, its width and its height
    idx strip_width
    idx ring_rows, rows_at_once  # a ring's size, and how many rows are put into it together
    idx ring_step  # between the panels' rings; 0 if they share one
    idx pitch  # between the pixels that wait to be projected
    idx waiting_at, sums_at, starts_at  # in a thread's scratch: those, a deep product's sums, and its rows
    idx later_rows, later_splits  # the second phase's tasks: the rows of each, and their number across
    idx follows[REMEMBERING]  # the task that each thread's rings are ready for

# A task's outputs, and the columns of the input that they read.
cdef struct Piece:
    idx n, first, stop, top, bottom, left, columns, source_left, source_columns


cdef inline Piece piece_of(const MobileBlock* job, idx task) noexcept nogil:
    cdef Piece at
    cdef idx strip = task // job.steps, part = strip // job.strips, band = part // job.splits
    at.n, at.left = band // job.bands, strip % job.strips * job.strip_width
    at.first, at.stop = split_range(job.channels, PANEL, part % job.splits, job.splits)
    at.top, at.bottom = split_range(job.stage.out.height, 1, band % job.bands * job.steps + task % job.steps,
                                    job.bands * job.steps)
    at.columns = min(job.strip_width, job.stage.out.width - at.left)
    at.source_left = clamp(origin(&job.across, at.left), 0, job.x.width)
    at.source_columns = clamp(origin(&job.across, at.left) + reach(&job.across, at.columns), at.source_left,
                              job.x.width) - at.source_left
    return at


cdef inline void fill_ring(const MobileBlock* job, const Piece* at, Shallow* product, idx channel,
                           real* lines, idx row, idx rows) noexcept nogil:
    cdef const elem* source = address(&job.x, at.n, 0, row, at.source_left)
    cdef idx y
    if not (job.expand.filters and at.source_columns):
        for y in range(rows):
            copy_panels(lines + y * at.source_columns * PANEL, source + y * job.x.row_step + channel,
                        at.source_columns, job.x.pixel_step, min(at.stop - channel, PANEL))
        return
    product.left, product.out, product.rows = <const real*>source, <elem*>lines, rows * at.source_columns
    write_plain(product)
    # The ring is in the first cache, and one long pass is quicker than one for each block of the product.
    if is_smooth(job.expand.activation):
        activate_in_place(product.out, product.rows, PANEL, product.columns, job.expand.activation.kind)
    if rescales(&job.expand):
        rescale(&job.expand, product.out, product.rows, PANEL, product.columns)


cdef inline idx rows_before(const MobileBlock* job, idx bottom) noexcept nogil:
    """Count the input's rows up to the last that the outputs above `bottom` read."""
    return clamp(origin(&job.down, bottom - 1) + job.down.size, 0, job.x.height)


cdef inline real* waiting_row(const MobileBlock* job, const Piece* at, idx y, real* scratch) noexcept nogil:
    """Find where a row of the piece waits to be projected."""
    cdef const Image* out = &job.stage.out
    if job.projects_later:
        return <real*>job.space.shared + ((at.n * out.height + y) * out.width + at.left) * job.pitch
    return scratch + job.waiting_at + (y - at.top) * at.columns * job.pitch


cdef inline outlined convolve_panel(const MobileBlock* job, const Piece* at, idx channel, idx made,
                                    real* scratch) noexcept nogil:
    """The ring has those of the input's rows above `made` that are still needed."""
    cdef vec weights[(WIDEST_WINDOW * WIDEST_WINDOW + 2) * BLOCK_VECTORS]  # and the two biases
    cdef idx taps = job.down.size * job.across.size, channels = min(at.stop - channel, PANEL)
    cdef idx line = at.source_columns * PANEL, last = rows_before(job, at.bottom), y, top, rows, i, slot
    cdef idx free = made % job.ring_rows  # the slot of the next row
    cdef real* biases = <real*>weights + taps * PANEL
    cdef real* ring = scratch + (channel - at.first) // PANEL * job.ring_step
    cdef Shallow product
    cdef RingRow row
    copy_panels(<real*>weights, <const elem*>job.depthwise.filters + channel, taps, job.channels, channels)
    copy_panels(biases, <const elem*>job.depthwise.bias + channel, 1, 0, channels)
    if job.expand.filters:
        copy_panels(biases + PANEL, <const elem*>job.expand.bias + channel, 1, 0, channels)
        product = Shallow(NULL, <idx*>(scratch + job.starts_at), NULL,
                          job.expand.filters + channel * job.x.channels, biases + PANEL, NULL, NULL, 0,
                          job.x.channels, round_up(channels, LANES), 0, PANEL, job.expand.activation, NULL)
        if is_smooth(product.activation):
            product.activation.kind = IDENTITY
    row.width, row.left = at.source_columns, origin(&job.across, at.left) - at.source_left
    row.bias, row.activation, row.pixels = biases, job.depthwise.activation, at.columns
    row.channels = round_up(channels, LANES) if job.project.filters else channels
    row.out_step = job.pitch if job.project.filters else job.stage.out.pixel_step
    for y in range(at.top, at.bottom):
        top = max(origin(&job.down, y), 0)
        while made < rows_before(job, y + 1):
            rows = min(job.rows_at_once, job.ring_rows - free, last - made)
            fill_ring(job, at, &product, channel, ring + free * line, made, rows)
            made, free = made + rows, free + rows if free + rows < job.ring_rows else 0
        row.rows = rows_before(job, y + 1) - top
        row.weights = <real*>weights + (top - origin(&job.down, y)) * job.across.size * PANEL
        for i in range(row.rows):
            slot = free - (made - top - i)
            row.lines[i] = ring + (slot if slot >= 0 else slot + job.ring_rows) * line
        if job.project.filters:
            row.out = <elem*>waiting_row(job, at, y, scratch) + channel
        else:
            row.out = address(&job.stage.out, at.n, channel, y, at.left)
        convolve_ring(&row, job.across.size, job.across.stride)
        if rescales(&job.depthwise):
            rescale(&job.depthwise, row.out, row.pixels, row.out_step, row.channels)
        if job.row_means.data:
            average_row(address(&job.row_means, at.n, channel, y, 0), row.out, row.pixels, row.out_step,
                        channels)


cdef inline void project_pixels(const MobileBlock* job, const Piece* at, idx y, idx pixels,
                                real* scratch) noexcept nogil:
    """Project adjoining pixels, from the start of the piece's row y on."""
    cdef const ConvOutput* stage = &job.stage
    cdef const real* left = waiting_row(job, at, y, scratch)
    cdef const idx* starts = <idx*>(scratch + job.starts_at)
    cdef elem* out = address(&stage.out, at.n, at.first, y, at.left)
    cdef idx depth = job.channels, first
    cdef Shallow shallow
    cdef Product deep
    if is_shallow(depth):
        shallow = Shallow(left, starts, NULL, job.project.filters + at.first * depth, stage.bias + at.first,
                          residual_at(stage, at.n, at.first, y, at.left), out, pixels, depth,
                          at.stop - at.first, stage.residual.pixel_step, stage.out.pixel_step,
                          stage.activation, NULL)
        write_plain(&shallow)
    else:
        deep = Product(left, starts, NULL, NULL, scratch + job.sums_at, pixels, depth, 0, 0,
                       even_share(depth, MOST_TERMS), False, NULL, NULL)
        for first from at.first <= first < at.stop by CHUNK:
            deep.right = job.project.filters + first * depth
            deep.columns = deep.pitch = round_up(min(at.stop - first, CHUNK), LANES)
            job.multiply(&deep, NO_TAPS)
            emit_pixels(stage, deep.result, deep.pitch, at.n, first, min(at.stop - first, CHUNK), y, at.left,
                        pixels, 1)
    if rescales(&job.project):
        rescale(&job.project, out, pixels, stage.out.pixel_step, at.stop - at.first)


cdef inline outlined finish_piece(const MobileBlock* job, const Piece* at, real* scratch) noexcept nogil:
    """Project if there is such a layer, and run the epilogue. The piece's channels are the result's."""
    cdef const ConvOutput* stage = &job.stage
    cdef idx rows = at.bottom - at.top, pixels = at.columns, y
    if job.project.filters:
        if spans_rows(&stage.out, pixels) and spans_rows(&stage.residual, pixels):
            rows, pixels = 1, rows * pixels
        list_rows(<idx*>(scratch + job.starts_at), 1, 0, pixels, job.pitch)
        for y in range(at.top, at.top + rows):
            project_pixels(job, at, y, pixels, scratch)
    if stage.program:
        epilogue_on_box(stage, at.n, at.first, at.stop - at.first, at.top, at.bottom - at.top, at.left,
                        at.columns)


cdef inline outlined later_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const MobileBlock* job = <MobileBlock*>context
    cdef const Image* out = &job.stage.out
    cdef idx blocks = ceil_div(out.height, job.later_rows), task, block
    cdef Piece at = Piece(0, 0, 0, 0, 0, 0, out.width, 0, 0)
    for task in range(start, stop):
        block = task // job.later_splits
        at.n, at.top = block // blocks, block % blocks * job.later_rows
        at.bottom = min(at.top + job.later_rows, out.height)
        at.first, at.stop = split_range(out.channels, PANEL, task % job.later_splits, job.later_splits)
        finish_piece(job, &at, <real*>scratch_of(&job.space, thread))


cdef inline outlined block_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef MobileBlock* job = <MobileBlock*>context
    cdef real* scratch = <real*>scratch_of(&job.space, thread)
    cdef idx follows = job.follows[thread] if thread < REMEMBERING else -1, task, made, channel
    cdef Piece at
    for task in range(start, stop):
        at = piece_of(job, task)
        made = clamp(origin(&job.down, at.top), 0, job.x.height)
        if task == follows and task % job.steps:
            made = max(made, rows_before(job, at.top))
        if job.expand.filters:
            list_rows(<idx*>(scratch + job.starts_at), job.rows_at_once, job.x.row_step, at.source_columns,
                      job.x.pixel_step)
        for channel from at.first <= channel < at.stop by PANEL:
            convolve_panel(job, &at, channel, made, scratch)
        if job.project.filters:
            at.stop = job.stage.out.channels
        if not job.projects_later:
            finish_piece(job, &at, scratch)
        follows = task + 1
    if thread < REMEMBERING:
        job.follows[thread] = follows


cdef inline void cut_block(MobileBlock* job, int team, idx room) noexcept nogil:
    """The rings get `room` reals of the second cache, and so do a task's inputs and its waiting pixels."""
    cdef const Image* out = &job.stage.out
    cdef idx panels = ceil_div(job.channels, PANEL)
    cdef idx ring_column = job.down.size * job.across.stride * job.channels
    cdef idx widest = clamp(room // ring_column, NARROWEST_STRIP, WIDEST_STRIP)
    if job.row_means.data:
        widest = out.width
    job.strip_width = min(round_up(even_share(out.width, widest), RUN), out.width)
    job.strips, job.splits = ceil_div(out.width, job.strip_width), 1
    cdef idx rows = out.batch * job.strips * out.height, halo = job.down.size - job.down.stride
    cdef idx repeated = (team - 1) * halo * (job.x.channels if job.expand.filters else PASSING_COST // 2)
    cdef bint shares_channels = team > 1 and (rows < team or repeated > rows * job.down.stride * PASSING_COST)
    job.projects_later = shares_channels and job.project.filters != NULL
    if not job.project.filters:
        job.splits = ceil_div(ring_column * job.strip_width, 2 * room)
    job.splits = min(round_up(job.splits, team if shares_channels else 1), panels)
    cdef idx held = job.down.stride * job.across.stride * job.x.channels
    held += 0 if shares_channels else job.pitch
    job.bands = 1
    if out.batch == 1 and job.strips * job.splits > 1 and not shares_channels:
        job.bands = clamp(out.height // SHORTEST_BAND, 1, team)
    cdef idx height = out.height // job.bands, pieces = out.batch * job.bands * job.strips
    job.steps = ceil_div(height, max(room // (held * job.strip_width), 1))
    if job.steps == 1 and job.splits > 1:
        job.splits = panels
        if panels * pieces >= 2 * team:
            return
    while pieces * job.splits * job.steps % team and job.steps < height:
        job.steps += 1


cdef inline idx cut_later(MobileBlock* job, int team, idx room) noexcept nogil:
    """Return the number of the second phase's tasks."""
    cdef const Image* out = &job.stage.out
    cdef Cut cut = Cut(even_share(out.height, room // (out.width * job.pitch)), 1)
    cdef Extent extent = Extent(out.batch, out.height, 1, out.width, out.channels, 6, 4)
    refine_cut(&cut, &extent, team)
    job.later_rows, job.later_splits = cut.block, cut.splits
    return out.batch * ceil_div(out.height, cut.block) * cut.splits


cdef inline idx lay_out_scratch(MobileBlock* job) noexcept nogil:
    """Return the bytes of scratch that a thread needs."""
    cdef idx columns = min(reach(&job.across, job.strip_width), job.x.width)
    cdef idx waiting = ceil_div(job.stage.out.height, job.bands * job.steps) * job.strip_width
    if job.projects_later:
        waiting = job.later_rows * job.stage.out.width
    job.rows_at_once = ceil_div(FEWEST_EXPANDED, columns) if job.expand.filters else 1
    job.ring_rows = round_up(job.down.size - 1 + job.rows_at_once, job.rows_at_once)
    if job.expand.filters and job.x.height * columns <= SMALL_PLANE:
        job.ring_rows = job.rows_at_once = job.x.height
    cdef idx ring = job.ring_rows * columns * PANEL
    job.ring_step = ring if job.steps > 1 else 0
    job.waiting_at = ring + job.ring_step * (ceil_div(ceil_div(job.channels, PANEL), job.splits) - 1)
    job.sums_at = job.waiting_at + (0 if job.projects_later else waiting * job.pitch)
    job.starts_at = job.sums_at + ((waiting + 1) * CHUNK if job.pitch > MOST_TERMS else 0)
    return job.starts_at * sizeof(real) + max(waiting, job.rows_at_once * columns) * sizeof(idx)


cdef inline Layer layer_of(const BlockLayer* given) noexcept nogil:
    return Layer(<const real*>given.filters.data, <const real*>given.bias.data,
                 Activation(given.activation.kind, given.activation.slope), given.gain, given.shift)


cdef inline outlined bind_mobile_block(const Call* call, Job* job) noexcept nogil:
    cdef BlockCall given = read_block_call(call)
    cdef MobileBlock* block = <MobileBlock*>job.arguments
    cdef const Image* out = &block.stage.out
    cdef idx room = call.l2_bytes // 3 // <idx>sizeof(real)
    block.x, block.down, block.across = image_of(given.x, False), given.down, given.across
    block.stage.out, block.stage.residual = image_of(given.out, False), image_of(given.residual, False)
    block.stage.program, block.stage.program_views = call.program, call.program_views
    block.expand, block.depthwise = layer_of(&given.expand), layer_of(&given.depthwise)
    block.project, block.channels = layer_of(&given.project), given.channels
    block.stage.bias, block.stage.activation = block.project.bias, block.project.activation
    block.multiply, block.row_means = <Multiply>given.multiply, image_of(given.row_means, False)
    block.pitch = odd_lines(block.channels) if block.project.filters else 0
    cdef double each = 1.5 + block.down.size * block.across.size / 8.0
    if block.expand.filters:
        each += block.down.stride * block.across.stride * (1 + block.x.channels / 16.0)
    if block.project.filters:
        each += out.channels / 16.0
    each = each * block.channels + (out.channels * call.program.cost if call.program else 0)
    cut_block(block, set_work(job, call, each * out.batch * out.height * out.width), room)
    forget_blocks(block.follows, job.team)
    add_phase(job, block_worker, out.batch * block.bands * block.splits * block.strips * block.steps, 1)
    if block.projects_later:
        job.shared_bytes = out.batch * out.height * out.width * block.pitch * sizeof(real)
        add_phase(job, later_worker, cut_later(block, job.team, room), 1)
    job.thread_bytes, job.flushes = lay_out_scratch(block), True
