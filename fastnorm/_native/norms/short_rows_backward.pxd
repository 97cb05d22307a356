# The gradients of the norms in short_rows.pxd.

from fastnorm._native.norms.gradients cimport add_to, input_gradient
from fastnorm._native.norms.moments cimport Affine, apply
from fastnorm._native.norms.runs cimport Runs, add_terms
from fastnorm._native.norms.short_rows cimport RowMoments, row_affine
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, likely, prefetch, prefetch_far, real, vec, vfma, vget, vload_some, vput, vsplat, vstore,
    vsums, vzero)

cdef enum:
    # Rows in the first pass, and vectors of a row in the second.
    UNROLL = 2

# Up to LANES rows.
cdef struct ShortRowBlock:
    const elem* x
    const elem* grad
    elem* out
    const real* weight  # may be null
    const RowMoments* moments
    idx rows, length


cdef inline void correlate_rows(const ShortRowBlock* block, idx top, vec* firsts, vec* seconds,
                                bint weighs) noexcept nogil:
    cdef idx length = block.length, whole = length - <size_t>length % LANES, ahead = LANES * length, at
    cdef const real* weight = block.weight if weighs else NULL
    cdef Affine maps[UNROLL]
    cdef vec totals[UNROLL]
    cdef vec products[UNROLL]
    cdef idx starts[UNROLL]
    cdef int i
    for i in range(UNROLL):
        maps[i], starts[i] = row_affine(block.moments, top + i), min(top + i, block.rows - 1) * length
        totals[i] = products[i] = vzero()
    for at from 0 <= at < whole by LANES:
        prefetch_far(block.x + starts[0] + UNROLL * at + ahead)
        prefetch_far(block.grad + starts[0] + UNROLL * at + ahead)
        prefetch(block.out + starts[0] + UNROLL * at + ahead)
        for i in range(UNROLL):
            add_terms(totals + i, products + i, maps + i, block.x + starts[i], block.grad + starts[i], weight,
                      at, LANES, True)
    for i in range(UNROLL):
        if whole < length:
            add_terms(totals + i, products + i, maps + i, block.x + starts[i], block.grad + starts[i], weight,
                      whole, <size_t>length % LANES, True)
        firsts[top + i], seconds[top + i] = totals[i], products[i]


cdef inline void write_columns(const ShortRowBlock* block, const real* means, real* sums, idx at, int vectors,
                               idx count) noexcept nogil:
    cdef vec weights[UNROLL]
    cdef vec dweights[UNROLL]
    cdef vec dbiases[UNROLL]
    cdef vec dy, normalized, mean, mean_product
    cdef Affine affine
    cdef idx row, place
    cdef int i
    for i in range(vectors):
        weights[i] = vload_some(block.weight + at + i * LANES, count) if block.weight else vsplat(1)
        dweights[i] = dbiases[i] = vzero()
    for row in range(block.rows):
        if likely(block.moments.rstd[row] != 0):
            affine = row_affine(block.moments, row)
            mean, mean_product = vsplat(means[row]), vsplat(means[LANES + row])
            for i in range(vectors):
                place = row * block.length + at + i * LANES
                dy, normalized = vget(block.grad + place, count), apply(vget(block.x + place, count), &affine)
                dweights[i], dbiases[i] = vfma(dy, normalized, dweights[i]), dbiases[i] + dy
                vput(block.out + place,
                     input_gradient(dy * weights[i], normalized, mean, mean_product, affine.gain), count)
    for i in range(vectors):
        add_to(sums + at + i * LANES, dweights[i], count)
        add_to(sums + block.length + at + i * LANES, dbiases[i], count)


cdef inline outlined backward_short_rows(const Runs* job, const RowMoments* moments, idx first, idx rows,
                                         real* sums) noexcept nogil:
    """The weights' gradients are added to `sums`. Rows that `moments` marks as left over are skipped."""
    cdef idx length = job.length, start = first * length, top, at = 0
    cdef ShortRowBlock block = ShortRowBlock(job.norm.x + start, job.norm.grad + start, job.norm.out + start,
                                             job.norm.weight, moments, rows, length)
    cdef vec firsts[LANES]
    cdef vec seconds[LANES]
    cdef real means[2][LANES]
    for top from 0 <= top < LANES by UNROLL:
        if block.weight:
            correlate_rows(&block, top, firsts, seconds, True)
        else:
            correlate_rows(&block, top, firsts, seconds, False)
    vstore(means[0], vsums(firsts) / vsplat(length) if job.norm.centred else vzero())
    vstore(means[1], vsums(seconds) / vsplat(length))
    while at + UNROLL * LANES <= length:
        write_columns(&block, <real*>means, sums, at, UNROLL, LANES)
        at += UNROLL * LANES
    while at < length:
        write_columns(&block, <real*>means, sums, at, 1, length - at)
        at += LANES
