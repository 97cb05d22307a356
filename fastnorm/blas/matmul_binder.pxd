# Chooses a product's method, and cuts it into tasks for the workers of matmul.pxd.

from fastnorm._native.common.activation cimport IDENTITY, Activation
from fastnorm._native.common.counting cimport ceil_div, clamp, even_share, round_up
from fastnorm._native.common.cutting cimport Cut, Extent, cut_for_team, forget_blocks
from fastnorm._native.common.product cimport BLOCK_ROWS, CHUNK, MOST_ROWS, PANEL
from fastnorm._native.common.rows cimport real_type
from fastnorm._native.runtime.job cimport Call, Job, View, Worker, add_phase, outlined, set_work
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES, idx, real
from fastnorm.blas.few_rows cimport FEW_ROWS
from fastnorm.blas.matmul cimport (
    BY_BLOCKS, BY_DOTS, BY_LINES, BY_PAIRS, FEWEST_PAIRED_ROWS, FEWEST_SHARING_ROWS, GEMV_TERMS, LEFT, OUT,
    RESIDUAL, RIGHT, SKEW, Matmul, MatmulJob, matmul_worker, packing_worker, paired_worker)
from fastnorm.blas.matrix cimport is_half, size_of, step_along
from fastnorm.blas.pack cimport slab_of
from fastnorm.blas.paired cimport PAIRED_ROWS, paired_scratch
from fastnorm.blas.paired_columns cimport BY_COLUMNS
from fastnorm.executor.signatures.products cimport MatmulCall, read_matmul_call


cdef inline void start_matmul(Matmul* job, const View* left, const View* right, const View* residual,
                              const View* out) noexcept nogil:
    """Begin with a plain product. The residual's data may be null."""
    job.views[LEFT], job.views[RIGHT], job.views[RESIDUAL], job.views[OUT] = left, right, residual, out
    job.program, job.bias, job.pair_scales = NULL, NULL, NULL
    job.packed, job.packed_type, job.activation = False, real_type(), Activation(IDENTITY, 0)
    job.packs_first = job.sums_in_place = job.by_rows = False


cdef inline idx gather_rows(Matmul* job, int kept_axes) noexcept nogil:
    """Take as rows every further batch axis that the steps allow. Return how many matrices remain."""
    cdef const View* out = job.views[OUT]
    cdef idx matrices = 1
    cdef int axis, from_last, i
    cdef bint joins = True
    job.rows, job.batch_axes = out.shape[out.rank - 2], 0
    for i in range(OUT + 1):
        job.row_steps[i] = step_along(job.views[i], 1)
    for axis in range(out.rank - 3, -1, -1):
        from_last = out.rank - 1 - axis
        if out.shape[axis] == 1:
            continue
        joins = joins and axis >= kept_axes and not step_along(job.views[RIGHT], from_last)
        for i in range(OUT + 1):
            if joins and i != RIGHT and job.rows == 1:
                job.row_steps[i] = step_along(job.views[i], from_last)
            elif i != RIGHT:
                joins = joins and step_along(job.views[i], from_last) == job.rows * job.row_steps[i]
        if joins:
            job.rows *= out.shape[axis]
        else:
            matrices, job.batch_axes = matrices * out.shape[axis], max(job.batch_axes, axis + 1)
    return matrices


cdef inline bint cut_product(const Matmul* job, Cut* cut, const Extent* extent, int team) noexcept nogil:
    """Packing a column again costs about as much as reading it four times."""
    return cut_for_team(cut, extent, team, (job.depth + job.columns) * sizeof(real),
                        job.depth * size_of(job.packed_type) * (1 if job.packed else 4))


cdef inline void cut_tiles(Matmul* job, idx matrices, int team, idx l2_bytes) noexcept nogil:
    """A slab of a block's left factor stays in the second cache, and so do its sums."""
    cdef bint few = job.rows <= FEW_ROWS
    # Memory limits these, and is quickest in long runs.
    cdef bint streams = few or (job.packed and job.rows < FEWEST_PAIRED_ROWS)
    # Each range of columns transposes the left factor again, if that lies in columns.
    cdef idx widest = 256 if job.packed or (job.sums_in_place and job.left_step != 1) else 128, most
    if streams:
        widest = 4096 if job.rows == 1 else 1024
    cdef Cut cut = Cut(job.rows, 1 if job.columns <= widest else ceil_div(job.columns, widest))
    cdef Extent extent = Extent(matrices, job.rows, job.rows if few else 2, 1, job.columns,
                                6 if job.packed else 16, 4)
    if job.rows > 48:
        most = clamp(l2_bytes * 7 // 10 // ((job.slab + widest) * <idx>sizeof(real)), 48, MOST_ROWS)
        cut.block = min(round_up(even_share(job.rows, most), BLOCK_ROWS), job.rows)
    job.by_rows = cut_product(job, &cut, &extent, team)
    job.block_rows, job.splits = cut.block, cut.splits
    job.blocks = 1 if cut.block == job.rows else ceil_div(job.rows, cut.block)
    widest = job.columns if cut.splits == 1 else ceil_div(ceil_div(job.columns, PANEL), cut.splits) * PANEL
    job.pitch = round_up(widest, 16) + SKEW


cdef inline void cut_pairs(Matmul* job, idx matrices, int team, idx l2_bytes) noexcept nogil:
    """A block's scaled rows stay in the second cache. Narrow tasks cost nothing, and even out the team.

    Rows that are paired by columns lie in one stream, which the third cache supplies as quickly.
    """
    cdef idx room = 3 * l2_bytes if BY_COLUMNS else l2_bytes // 3
    cdef idx most = clamp(room // (job.depth * <idx>sizeof(real)), 80, MOST_ROWS)
    cdef Cut cut = Cut(min(round_up(even_share(job.rows, most), PAIRED_ROWS), job.rows), 1)
    cdef Extent extent = Extent(matrices, job.rows, 1, 1, job.columns, 6, 24)
    cut_product(job, &cut, &extent, team)
    job.by_rows = True  # a thread keeps to the rows that it has scaled
    job.block_rows, job.blocks, job.pitch = cut.block, ceil_div(job.rows, cut.block), 0
    if BY_COLUMNS:
        job.splits = min(round_up(ceil_div(job.columns, 2 * CHUNK), cut.splits), ceil_div(job.columns, PANEL))
        job.pitch = 2 * CHUNK + SKEW
    else:
        # A program is quicker over longer rows.
        job.splits = max(cut.splits, ceil_div(job.columns, 2 * PANEL if job.program else PANEL))


cdef inline void choose_method(Matmul* job) noexcept nogil:
    cdef const View* left = job.views[LEFT]
    cdef const View* out = job.views[OUT]
    job.columns, job.depth = out.shape[out.rank - 1], left.shape[left.rank - 1]
    job.left_step = step_along(left, 0) if job.depth > 1 else 1
    job.column_step = step_along(job.views[RIGHT], 0) if job.columns > 1 else 1
    job.method, job.slab = BY_BLOCKS, slab_of(job.depth)
    if not IS_DOUBLE and job.pair_scales and job.rows >= FEWEST_PAIRED_ROWS and job.left_step == 1:
        job.method = BY_PAIRS
    elif is_half(job.packed_type):
        job.pair_scales = NULL  # halves are scaled only as the paired product widens them
    elif job.rows <= FEW_ROWS and not job.packed:
        if job.row_steps[RIGHT] == 1 and (job.columns == 1 or job.column_step != 1):
            job.method, job.slab = BY_DOTS, min(job.depth, GEMV_TERMS)
        elif job.column_step == 1:
            job.method, job.slab = BY_LINES, min(job.depth, GEMV_TERMS)


cdef inline void spare_memory_traffic(Matmul* job, idx matrices, const Call* call) noexcept nogil:
    """This is for a product by blocks whose right factor is not packed yet."""
    cdef idx right_bytes = job.depth * job.columns * sizeof(real)
    cdef idx out_bytes = matrices * job.rows * job.columns * sizeof(real)
    # Stores that miss the cache then hide behind the products.
    job.sums_in_place = (job.rows > 48 and right_bytes + out_bytes > call.l2_bytes
                         and not (is_half(job.views[OUT].type) or job.views[RESIDUAL].data))
    job.packed = job.packs_first = (matrices == 1 and job.rows >= FEWEST_SHARING_ROWS
                                    and right_bytes <= call.l3_bytes // 4)


cdef inline idx lay_out_scratch(Matmul* job) noexcept nogil:
    """Return the reals that a thread needs."""
    cdef idx widened = job.slab * PANEL if is_half(job.packed_type) else 0
    if job.method == BY_PAIRS:
        job.left_at = job.block_rows * job.pitch + (job.block_rows + PAIRED_ROWS) * PANEL
        job.right_at = job.left_at + paired_scratch(job.block_rows, ceil_div(job.depth, job.slab))
        return job.right_at + widened
    # Rows that lie a large power of two apart would crowd into a few cache sets.
    job.copies_left = job.method != BY_LINES and (job.left_step != 1 or job.pair_scales != NULL or (
        job.block_rows > 48 and job.pitch > 128 and job.row_steps[LEFT] * sizeof(real) % 2048 == 0))
    job.copies_left = job.copies_left or is_half(job.views[LEFT].type)
    job.left_at = job.right_at = (job.block_rows + 1) * job.pitch
    if job.copies_left:
        job.right_at += round_up(job.block_rows * (job.slab + SKEW), 16)
    return job.right_at + (job.slab * CHUNK if job.method == BY_BLOCKS and not job.packed else widened)


cdef inline outlined bind_matmul(const Call* call, Job* job) noexcept nogil:
    cdef MatmulCall given = read_matmul_call(call)
    cdef Matmul* matmul = <Matmul*>job.arguments
    start_matmul(matmul, given.left, given.right, given.residual, given.out)
    matmul.program, matmul.program_views = call.program, call.program_views
    matmul.bias, matmul.pair_scales = <const real*>given.bias.data, <const real*>given.pair_scales.data
    matmul.activation = Activation(given.activation.kind, given.activation.slope)
    if given.is_packed:
        matmul.packed, matmul.packed_type = True, given.right.type
    cdef idx matrices = gather_rows(matmul, 0)
    choose_method(matmul)
    if matmul.method == BY_BLOCKS and not matmul.packed:
        spare_memory_traffic(matmul, matrices, call)
    cdef double each = 1 + matmul.depth / 16.0 + (call.program.cost if call.program else 0)
    # Fetching the right factor takes as long as using it on 16 rows.
    set_work(job, call, <double>matrices * matmul.columns * (matmul.rows * each + matmul.depth))
    cdef bint pairs = not IS_DOUBLE and matmul.method == BY_PAIRS
    if pairs:
        cut_pairs(matmul, matrices, job.team, call.l2_bytes)
        forget_blocks((<MatmulJob*>matmul).held, job.team)
    else:
        cut_tiles(matmul, matrices, job.team, call.l2_bytes)
    job.thread_bytes = lay_out_scratch(matmul) * sizeof(real)
    # Trained weights may be subnormal, which is slow. A convolution flushes them too.
    job.flushes = given.is_packed and not IS_DOUBLE
    if matmul.packs_first:
        job.shared_bytes = matmul.depth * round_up(matmul.columns, LANES) * sizeof(real)
        add_phase(job, packing_worker,
                  ceil_div(matmul.depth, matmul.slab) * ceil_div(matmul.columns, CHUNK), 1)
    add_phase(job, <Worker>paired_worker if pairs else <Worker>matmul_worker,
              matrices * matmul.blocks * matmul.splits, 1)
