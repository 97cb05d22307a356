# The one matrix product that convolutions use, with two back ends: a packed microkernel and BLAS.

cdef enum:
    # The microkernel's block of the result, which fills the vector registers.
    BLOCK_ROWS = 6
    BLOCK_VECTORS = REGISTERS // 8
    PANEL = BLOCK_VECTORS * LANES
    # The most columns in one product; a multiple of PANEL on every target.
    CHUNK = 64

# Row i of the left factor is at left + starts[i], and the right factor is packed. But `taps` may give
# the place of each k in a row of the left factor, or the place of each row of the right.
cdef enum:
    NO_TAPS, TAPS_LEFT, TAPS_RIGHT

cdef struct Product:
    const real* left
    const idx* starts
    const idx* taps
    const real* right  # [panel][k][column]; only the last panel may be narrower
    real* result  # [row][column], with room for one more row
    idx rows, depth
    idx columns  # a multiple of LANES
    idx pitch  # between the result's rows
    idx depth_block  # terms summed at a time; fewer round less
    bint accumulates
    Lookahead* lookahead  # may be null

# BLAS's integers have 32 bits or 64, by its build. It takes them by address, so on a little-endian
# machine a small 64-bit one is right for both.
ctypedef long long blas_int
ctypedef void (*Sgemm)(char*, char*, blas_int*, blas_int*, blas_int*, float*, float*, blas_int*, float*,
                       blas_int*, float*, float*, blas_int*) noexcept nogil


cdef inline void microkernel(int rows, int vectors, int form, const Product* product, idx row,
                             idx first, idx depth, const real* right, real* result,
                             const char* ahead, idx ahead_step) noexcept nogil:
    cdef vec sums[BLOCK_ROWS][BLOCK_VECTORS]
    cdef vec factors[BLOCK_VECTORS]
    cdef const real* left[BLOCK_ROWS]
    cdef const idx* taps = product.taps
    cdef idx pitch = product.pitch, k, at
    cdef vec value
    cdef int i, j
    for i in range(rows):
        left[i] = product.left + product.starts[min(row + i, product.rows - 1)]
        for j in range(vectors):
            sums[i][j] = vzero()
    for k in range(first, first + depth):
        at = taps[k] if form == TAPS_LEFT else k
        for j in range(vectors):
            factors[j] = vload(right + j * LANES + (taps[k] if form == TAPS_RIGHT else 0))
        if form != TAPS_RIGHT:
            prefetch_far(ahead)
            # With few rows, one fetch for each k would skip lines of a wide panel.
            if vectors * sizeof(vec) > 2 * CACHE_LINE:
                prefetch_far(ahead + (ahead_step >> 1))
            ahead += ahead_step
            right += vectors * LANES
        for i in range(rows):
            value = vsplat(left[i][at])
            for j in range(vectors):
                sums[i][j] = vfma(value, factors[j], sums[i][j])
    if first or product.accumulates:
        for i in range(rows):
            for j in range(vectors):
                sums[i][j] = sums[i][j] + vload(result + i * pitch + j * LANES)
    for i in range(rows):
        for j in range(vectors):
            vstore(result + i * pitch + j * LANES, sums[i][j])


cdef inline void multiply_panel(int vectors, int form, const Product* product,
                                idx column) noexcept nogil:
    cdef idx width = vectors * LANES, rows = product.rows, first, depth, row, left_over
    cdef idx ahead_step = ceil_div(width * sizeof(real), ceil_div(rows, BLOCK_ROWS))
    cdef const real* right = product.right + column * (1 if form == TAPS_RIGHT else product.depth)
    cdef const char* ahead
    cdef real* result
    for first from 0 <= first < product.depth by product.depth_block:
        depth = min(product.depth_block, product.depth - first)
        # Filters lie in the order of use, so the blocks of rows share fetching the next piece.
        ahead = <const char*>(right + max(depth, 64) * width)
        row = 0
        while row < rows:
            result = product.result + row * product.pitch + column
            left_over = rows - row
            if product.lookahead:
                fetch_some(product.lookahead)
            # Two blocks of four rows keep the units busier than six rows and two.
            if left_over > 8 or 4 < left_over <= 6:
                microkernel(6, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 6
            elif left_over > 2:
                microkernel(4, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 4
            else:
                microkernel(2, vectors, form, product, row, first, depth, right, result, ahead, ahead_step)
                row += 2
            ahead += depth * ahead_step
        if form != TAPS_RIGHT:
            right += depth * width


cdef inline void multiply(const Product* product, int form) noexcept nogil:
    """result = left @ right. Each form has a wrapper, so that it is compiled once."""
    cdef idx column, vectors
    for column from 0 <= column < product.columns by PANEL:
        vectors = (product.columns - column) // LANES
        if vectors >= BLOCK_VECTORS:
            multiply_panel(BLOCK_VECTORS, form, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 3:
            multiply_panel(3, form, product, column)
        elif BLOCK_VECTORS > 2 and vectors == 2:
            multiply_panel(2, form, product, column)
        else:
            multiply_panel(1, form, product, column)


cdef inline idx steps_of(const Product* product, idx columns) noexcept nogil:
    """How often products of this many columns in all call the microkernel."""
    return (ceil_div(product.rows, BLOCK_ROWS) * ceil_div(product.depth, product.depth_block)
            * ceil_div(columns, PANEL))


cdef void multiply_with_blas(const Product* product, Sgemm sgemm, blas_int left_pitch) noexcept nogil:
    """The same for float32, evenly spaced rows, no taps and a right factor in one panel."""
    cdef blas_int rows = product.rows, columns = product.columns, depth
    cdef float one = 1, keep = 0
    cdef idx first
    for first from 0 <= first < product.depth by product.depth_block:
        depth = min(product.depth_block, product.depth - first)
        # BLAS is column-major, so it is asked for the transpose: right' @ left'.
        sgemm("N", "N", &columns, &rows, &depth, &one, <float*>product.right + first * columns, &columns,
              <float*>product.left + first, &left_pitch, &keep, <float*>product.result, &columns)
        keep = 1


cdef void pack_rows(real* panel, idx width, const real* matrix, idx step, idx rows,
                    idx depth) noexcept nogil:
    """Transpose up to LANES rows of matrix[row][k] into panel[k][width], filling with zeros."""
    cdef vec square[LANES]
    cdef idx k, i
    for k from 0 <= k < depth by LANES:
        for i in range(LANES):
            square[i] = vload_some(matrix + i * step + k, depth - k) if i < rows else vzero()
        vtranspose(square)
        for i in range(LANES):
            if k + i < depth:
                vstore(panel + (k + i) * width, square[i])


cdef inline idx splits_for(idx columns, idx blocks, int team) noexcept nogil:
    """Into how many tasks to cut the columns, when the blocks of rows would not share out evenly."""
    cdef idx chunks = ceil_div(columns, CHUNK), splits, best = 1
    cdef double rounds, cost, lowest = 0
    for splits in range(1, min(chunks, team) + 1):
        rounds = ceil_div(blocks * splits, team)
        # Each task prepares the left factor again, at about a third of the cost of a chunk.
        cost = rounds * (ceil_div(chunks, splits) + 0.3)
        if splits == 1 or cost < lowest:
            best, lowest = splits, cost
    return best


cdef inline (idx, idx) split_range(idx columns, idx split, idx splits) noexcept nogil:
    cdef idx chunks = ceil_div(columns, CHUNK)
    return chunks * split // splits * CHUNK, min(chunks * (split + 1) // splits * CHUNK, columns)
