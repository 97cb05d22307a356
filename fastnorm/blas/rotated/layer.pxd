# The Jobs of a linear layer or 1x1 convolution in rotated bytes. Its images are [batch][row][pixel][channel].
#
# An image's pixels have much in common, on which bytes would be wasted. So a pixel that is nearer to its
# image's centre than to zero has the centre taken off, and its sums start from the centre's finer product.

from libc.string cimport memset

from fastnorm._native.common.activation cimport Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport (
    REMEMBERING, Cut, Extent, block_and_split, cut_finely, forget_blocks, holds_block, split_range)
from fastnorm._native.common.product cimport BLOCK_ROWS, PANEL
from fastnorm._native.common.spans cimport over_rows
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Program, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm._native.simd.integer cimport HAS_BYTE_DOT
from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vec, vfma, vload, vload_some, vsplat, vstore, vsum, vzero)
from fastnorm.blas.integers.output cimport FloatOutput, write_floats
from fastnorm.blas.rotated.layout cimport CHUNK, ROW_PITCH, block_for, column_words, block_words, words_in
from fastnorm.blas.rotated.microkernel cimport ByteBlock, multiply_block
from fastnorm.blas.rotated.quantize cimport ROWS_TOGETHER, FloatRow, quantize_column, rotate_rows
from fastnorm.executor.signatures.integers cimport (
    CentresCall, RotatedLayerCall, RotatedPanelsCall, read_centres_call, read_rotated_layer_call,
    read_rotated_panels_call)

cdef enum:
    MOST_TASK_ROWS = 120
    SAMPLED_PIXELS = 32

cdef struct RotatedLayer:
    Scratch space
    RotatedLayerCall call
    const Program* program
    const View* program_views
    idx rows, columns, depth, block, task_rows, row_tasks, splits, pitch
    idx held_rows  # how many are quantized into one place, with two to spare
    idx zeros_at, own_rows_at  # in a thread's scratch, after the sums
    bint by_rows
    idx held[REMEMBERING]

cdef struct RotatedPanels:
    Scratch space
    RotatedPanelsCall call

cdef struct Centres:
    Scratch space
    CentresCall call


cdef inline const real* pixel_of(const View* image, idx n, idx y, idx x) noexcept nogil:
    return <real*>image.data + n * image.steps[0] + y * image.steps[1] + x * image.steps[2]


cdef inline bint is_nearer(const real* x, const real* centre, idx depth) noexcept nogil:
    """Whether `x` is nearer to the centre than to zero. It is not if either holds a NaN."""
    cdef vec even = vzero(), odd = vzero(), half = vsplat(-0.5), term
    cdef idx whole = depth // (2 * LANES) * (2 * LANES), k
    for k from 0 <= k < whole by 2 * LANES:
        term = vload(centre + k)
        even = vfma(vfma(term, half, vload(x + k)), term, even)
        term = vload(centre + k + LANES)
        odd = vfma(vfma(term, half, vload(x + k + LANES)), term, odd)
    for k from whole <= k < depth by LANES:
        term = vload(centre + k)
        even = vfma(vfma(term, half, vload_some(x + k, depth - k)), term, even)
    return vsum(even + odd) > 0


cdef inline outlined quantize_span(const RotatedLayer* job, real* to, idx start, idx stop) noexcept nogil:
    """The last word of a row's first block says whether it was centred."""
    cdef const View* image = job.call.image
    cdef const View* centres = job.call.centres
    cdef idx height = image.shape[1], width = image.shape[2], first, count, i
    cdef idx n = start // width // height, y = start // width % height, x = start % width
    cdef FloatRow rows[ROWS_TOGETHER]
    cdef const real* centre
    for first from start <= first < stop by ROWS_TOGETHER:
        count = min(<idx>ROWS_TOGETHER, stop - first)
        for i in range(count):
            rows[i] = FloatRow(pixel_of(image, n, y, x), NULL)
            if centres.data:
                centre = <real*>centres.data + n * centres.steps[0]
                rows[i].centre = centre if is_nearer(rows[i].terms, centre, job.depth) else NULL
            to[(i + 1) * ROW_PITCH - 1] = rows[i].centre != NULL
            x += 1
            if x == width:
                n, y, x = n + (y + 1) // height, (y + 1) % height, 0
        rotate_rows(to, job.held_rows * ROW_PITCH, rows, count, <real*>job.call.factors.data, job.depth,
                    job.block, ROWS_TOGETHER * image.steps[2])
        to += count * ROW_PITCH


cdef inline outlined span_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const RotatedLayer* job = <RotatedLayer*>context
    quantize_span(job, <real*>job.space.shared + start * ROW_PITCH, start, stop)


cdef inline void list_starts(const RotatedLayer* job, const real** starts, const real* left,
                             const real* zeros, idx top, idx rows, idx first) noexcept nogil:
    """List what each row's sums start from, in the columns from `first` on."""
    cdef const View* products = job.call.centre_products
    cdef idx pixels = job.call.image.shape[1] * job.call.image.shape[2], row
    cdef idx image = top // pixels, end = (image + 1) * pixels - top
    for row in range(rows + 2):
        if row == end:
            image, end = image + 1, end + pixels
        starts[row] = zeros
        if products.data and row < rows and left[row * ROW_PITCH + ROW_PITCH - 1]:
            starts[row] = <real*>products.data + image * products.steps[0] + first


cdef inline outlined write_tile(const RotatedLayer* job, real* sums, idx top, idx rows, idx first,
                                idx columns) noexcept nogil:
    cdef const RotatedLayerCall* call = &job.call
    cdef Activation activation = Activation(call.activation.kind, call.activation.slope)
    write_floats(FloatOutput(call.out, call.bias, call.residual, activation, True), sums, job.pitch, top,
                 rows, first, columns)
    over_rows(job.program, job.program_views, top, rows, first, columns)


cdef inline outlined rotated_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const RotatedLayer* job = <RotatedLayer*>context
    cdef real* sums = <real*>scratch_of(&job.space, thread)
    cdef const real* starts[MOST_TASK_ROWS + BLOCK_ROWS]
    cdef const real* own_sums[MOST_TASK_ROWS + BLOCK_ROWS]
    cdef real* left = sums + job.own_rows_at
    cdef ByteBlock block
    cdef idx task, row_task, split, top, first, end, columns, row, k
    memset(sums + job.zeros_at, 0, job.pitch * sizeof(real))
    block.pitch = job.pitch
    for row in range(job.task_rows + 2):
        own_sums[row] = sums + row * job.pitch
    for task in range(start, stop):
        row_task, split = block_and_split(task, job.row_tasks, job.splits, job.by_rows)
        top = row_task * job.task_rows
        block.rows = min(job.task_rows, job.rows - top)
        if not job.by_rows:
            left = <real*>job.space.shared + top * ROW_PITCH
        elif not holds_block(<idx*>job.held, thread, row_task):
            quantize_span(job, left, top, top + block.rows)
        first, end = split_range(job.columns, PANEL, split, job.splits)
        block.right = <real*>job.call.panels.data + first * column_words(job.depth)
        while first < end:
            columns = min(job.pitch - 16, end - first)
            list_starts(job, starts, left, sums + job.zeros_at, top, block.rows, first)
            block.earlier_at = 0
            while block.earlier_at < columns:
                block.left, block.result, block.earlier = left, sums + block.earlier_at, &starts[0]
                for k from 0 <= k < job.depth by job.block:
                    block.words = words_in(min(job.block, job.depth - k))
                    multiply_block(&block)
                    block.left, block.earlier = block.left + job.held_rows * ROW_PITCH, &own_sums[0]
                    block.right += block_words(4 * block.words) * PANEL
                block.earlier_at += PANEL
            for row from 0 <= row < block.rows by 48:
                write_tile(job, sums + row * job.pitch, top + row, min(48, block.rows - row), first, columns)
            first += columns


cdef inline outlined bind_rotated_layer(const Call* call, Job* base) noexcept nogil:
    """A thread that keeps to its own rows quantizes them itself, and they never leave its cache."""
    if not HAS_BYTE_DOT:
        return
    cdef RotatedLayer* job = <RotatedLayer*>base.arguments
    job.call = read_rotated_layer_call(call)
    job.program, job.program_views = call.program, call.program_views
    job.rows, job.columns, job.depth = job.call.out.shape[0], job.call.out.shape[1], job.call.image.shape[3]
    job.block = block_for(job.depth)
    cdef double each = 1 + job.depth / 48.0 + (call.program.cost if call.program else 0)
    cdef int team = set_work(base, call, job.columns * (job.rows * each + column_words(job.depth)))
    # A task's rows are read again for each panel, and so should stay in the second cache.
    cdef idx most = clamp(call.l2_bytes // 3 // job.depth, 48, MOST_TASK_ROWS)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), BLOCK_ROWS), job.rows), 1)
    cdef Extent extent = Extent(1, job.rows, 2, 1, job.columns, 12, 8)
    job.by_rows = cut_finely(&cut, &extent, team, (job.depth + job.columns) * sizeof(real), job.depth,
                             4 * PANEL)
    job.task_rows, job.row_tasks, job.splits = cut.block, ceil_div(job.rows, cut.block), cut.splits
    forget_blocks(job.held, team)
    job.pitch = (64 if job.rows > 8 else 512) + 16
    job.held_rows = (job.task_rows if job.by_rows else job.rows) + 2
    job.zeros_at = (job.task_rows + 2) * job.pitch
    job.own_rows_at = job.zeros_at + job.pitch
    cdef idx held_bytes = ceil_div(job.depth, job.block) * job.held_rows * ROW_PITCH * sizeof(real)
    base.thread_bytes, base.flushes = job.own_rows_at * sizeof(real), True
    if job.by_rows:
        base.thread_bytes += held_bytes
    else:
        base.shared_bytes = held_bytes
        add_phase(base, span_worker, job.rows, round_up(GRAIN // 2 // job.depth + 1, ROWS_TOGETHER))
    add_phase(base, rotated_worker, job.row_tasks * job.splits, 1)


cdef inline outlined columns_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """The last panel is filled up with its last column."""
    cdef const RotatedPanelsCall* call = &(<RotatedPanels*>context).call
    cdef idx depth = call.weight.shape[1], size = PANEL * column_words(depth), column
    for column in range(start * PANEL, stop * PANEL):
        quantize_column(<real*>call.out.data + column // PANEL * size, column % PANEL,
                        <real*>call.weight.data + min(column, call.weight.shape[0] - 1) * depth,
                        <real*>call.factors.data, depth, block_for(depth))


cdef inline outlined bind_rotated_panels(const Call* call, Job* job) noexcept nogil:
    cdef RotatedPanelsCall given = read_rotated_panels_call(call)
    (<RotatedPanels*>job.arguments).call, job.flushes = given, True
    set_work(job, call, 4.0 * elements_of(given.weight))
    add_phase(job, columns_worker, ceil_div(given.weight.shape[0], PANEL), 1)


cdef inline outlined centres_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Steps of the golden ratio spread the sampled pixels over an image of any width."""
    cdef const CentresCall* call = &(<Centres*>context).call
    cdef idx width = call.image.shape[2], depth = call.image.shape[3], image, pixel, i, k
    cdef const real* x
    cdef real* centre
    for image in range(start, stop):
        centre = <real*>call.out.data + image * call.out.steps[0]
        memset(centre, 0, round_up(depth, CHUNK) * sizeof(real))
        for i in range(SAMPLED_PIXELS):
            pixel = (2 * i + 1) * 20251 % 65536 * call.image.shape[1] * width // 65536
            x = pixel_of(call.image, image, pixel // width, pixel % width)
            for k from 0 <= k < depth by LANES:
                vstore(centre + k, vfma(vload_some(x + k, depth - k), vsplat(1.0 / <double>SAMPLED_PIXELS),
                                        vload(centre + k)))


cdef inline outlined bind_centres(const Call* call, Job* job) noexcept nogil:
    cdef CentresCall given = read_centres_call(call)
    (<Centres*>job.arguments).call, job.flushes = given, True
    set_work(job, call, <double>SAMPLED_PIXELS * elements_of(given.out))
    add_phase(job, centres_worker, given.image.shape[0], 1)
