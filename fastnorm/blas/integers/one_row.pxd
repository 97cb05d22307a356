# One row times weights of int16. Memory limits it, and serves several streams a third faster than one.

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport BLOCK_VECTORS, PANEL
from fastnorm._native.common.quantized cimport words_for
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.integer cimport vdot_pairs, vto_real, vword
from fastnorm._native.simd.vector cimport (
    CACHE_LINE, LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat, vstore, vzero)
from fastnorm.blas.integers.formats cimport INT16
from fastnorm.blas.integers.microkernel cimport IntegerProduct

cdef enum:
    STREAMS = 4
    FETCHED_AHEAD = 256  # words


cdef inline bint is_one_row(const IntegerProduct* product) noexcept nogil:
    return (product.format == INT16 and product.rows == product.taps == 1 and product.columns % PANEL == 0
            and product.columns > PANEL)


cdef inline void add_block(const IntegerProduct* product, const real* left, const real** right, idx steps,
                           real** results) noexcept nogil:
    """Add one block of each stream's panel. A panel that comes twice gets the same sums twice."""
    cdef vec sums[STREAMS * BLOCK_VECTORS]
    cdef vec word, scale = vsplat(left[product.block >> 1])
    cdef const real* words
    cdef idx k
    cdef int i
    for i in range(STREAMS * BLOCK_VECTORS):
        sums[i] = vzero()
    for k in range(steps):
        word = vword(left + k)
        for i in range(STREAMS * BLOCK_VECTORS):
            words = right[i // BLOCK_VECTORS] + (k + 2) * PANEL + i % BLOCK_VECTORS * LANES
            sums[i] = vdot_pairs(sums[i], word, vload(words))
            if i % BLOCK_VECTORS * sizeof(vec) % CACHE_LINE == 0:
                prefetch_far(words + FETCHED_AHEAD)
    for i in range(STREAMS * BLOCK_VECTORS):
        sums[i] = vto_real(sums[i]) * vload(right[i // BLOCK_VECTORS] + i % BLOCK_VECTORS * LANES)
        sums[i] = vfma(sums[i], scale, vload(results[i // BLOCK_VECTORS] + i % BLOCK_VECTORS * LANES))
    for i in range(STREAMS * BLOCK_VECTORS):
        vstore(results[i // BLOCK_VECTORS] + i % BLOCK_VECTORS * LANES, sums[i])


cdef inline outlined multiply_one_row(const IntegerProduct* product) noexcept nogil:
    """It gives the bits of `multiply_integers`. Each stream has a share of the panels."""
    cdef idx panels = product.columns // PANEL, share = ceil_div(panels, STREAMS), turn, panel, first
    cdef const real* right[STREAMS]
    cdef real* results[STREAMS]
    cdef const real* left
    cdef int i, j
    for turn in range(share):
        for i in range(STREAMS):
            panel = min(i * share + turn, panels - 1)
            right[i] = product.right + panel * product.column_words * PANEL
            results[i] = product.result + panel * PANEL
            for j in range(BLOCK_VECTORS):
                vstore(results[i] + j * LANES, vzero())
        left = product.left[0]
        for first from 0 <= first < product.depth by product.block:
            add_block(product, left, right, words_for(min(product.block, product.depth - first)), results)
            left += product.block // 2 + LANES
            for i in range(STREAMS):
                right[i] += (product.block // 2 + 2) * PANEL
