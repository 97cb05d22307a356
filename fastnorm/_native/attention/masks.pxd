# Finding the last keys of an attention that weigh nothing. They are left out in whole chunks, and only where
# that changes no bit, so it does not matter which queries share a block.

from libc.math cimport INFINITY
from libc.string cimport memcmp

from fastnorm._native.common.counting cimport round_up
from fastnorm._native.common.product cimport CHUNK
from fastnorm._native.simd.bits cimport vany, vint
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, LANES, idx, real, vabs, vat_least, vec, vlargest, vless, vload, vload_some, vsplat, vsum,
    vzero)
from fastnorm._native.runtime.job cimport BOOL, View
from fastnorm.blas.matmul cimport Matmul

# This is a signature's Hiding, with the mask's view in place of its number.
cdef struct Mask:
    const View* view  # null if none is known
    bint by_true
    double score, gain

cdef struct Shown:
    idx keys  # the first so many
    real highest  # of the mask over the other keys


cdef inline vec last_chunk_top(const real* x, idx length) noexcept nogil:
    """Find the largest in each lane of a row's last chunk. NaN counts as infinity."""
    cdef vec top = vsplat(-INFINITY), infinity = vsplat(INFINITY), value
    cdef idx at
    for at from (length - 1) // CHUNK * CHUNK <= at < length by LANES:
        # The row is longer than a chunk, so a last vector can overlap the one before.
        value = vload(x + min(at, length - LANES))
        top = vat_least(vless(value, infinity, value, infinity), top)
    return top


cdef inline idx reach_above(const real* x, idx length, real limit, vec* highest) noexcept nogil:
    """Drop chunks from the end that are all below `limit`, but not the first. Raise `highest` to them."""
    cdef vec top
    while length > CHUNK and x[length - 1] < limit:
        top = last_chunk_top(x, length)
        if vany(vless(top, vsplat(limit), vzero(), vint(-1))):
            break
        length, highest[0] = (length - 1) // CHUNK * CHUNK, vat_least(top, highest[0])
    return length


cdef inline idx weighty_keys(const real* scores, idx length, real largest) noexcept nogil:
    """Count the first keys, after which all exponentials are zero."""
    cdef vec unused = vzero()
    return reach_above(scores, length, largest - (710 if IS_DOUBLE else 88), &unused)


cdef inline idx reach_of_flags(const char* flags, idx length, char hidden) noexcept nogil:
    cdef idx first
    while length > CHUNK and flags[length - 1] == hidden:
        first = (length - 1) // CHUNK * CHUNK
        if memcmp(flags + first, flags + first + 1, length - first - 1):
            break
        length = first
    return length


cdef inline idx own_rows(const View* mask) noexcept nogil:
    """Rows that broadcasting repeats count once, so heads share the search."""
    cdef idx rows = 1
    cdef int axis
    for axis in range(mask.rank - 1):
        rows *= mask.shape[axis] if mask.steps[axis] else 1
    return rows


cdef inline Shown shown_by_row(const Mask* hiding, idx own_row) noexcept nogil:
    cdef const View* mask = hiding.view
    cdef idx length = mask.shape[mask.rank - 1], at = 0
    cdef vec highest = vsplat(-INFINITY)
    cdef int axis
    for axis in range(mask.rank - 2, -1, -1):
        if mask.steps[axis]:
            at, own_row = at + own_row % mask.shape[axis] * mask.steps[axis], own_row // mask.shape[axis]
    if mask.type == BOOL:
        return Shown(reach_of_flags(mask.data + at, length, hiding.by_true), hiding.score)
    length = reach_above(<const real*>mask.data + at, length, hiding.score, &highest)
    return Shown(length, vlargest(highest))


cdef inline Shown shown_to_block(const View* mask, const Shown* by_row, idx top, idx rows) noexcept nogil:
    """Find the keys that are shown to any of these rows of the scores."""
    cdef Shown shown = Shown(0, -INFINITY)
    cdef idx row, rest, at, count
    cdef int axis
    for row in range(top + rows - 1, top - 1, -1):
        rest, at, count = row, 0, 1
        for axis in range(mask.rank - 2, -1, -1):
            if mask.steps[axis]:
                at, count = at + rest % mask.shape[axis] * count, count * mask.shape[axis]
            rest //= mask.shape[axis]
        shown = Shown(max(shown.keys, by_row[at].keys), max(shown.highest, by_row[at].highest))
        if shown.keys == mask.shape[mask.rank - 1]:
            break
    return shown


cdef inline double largest_size(const real* x, idx rows, idx row_step, idx columns,
                                idx column_step) noexcept nogil:
    """The result is infinity if an element is not finite, or if none adjoin."""
    cdef vec largest = vzero(), faults = vzero(), value
    cdef idx row, at
    if column_step != 1:
        rows, row_step, columns, column_step = columns, column_step, rows, row_step
    if column_step != 1:
        return INFINITY
    for row in range(rows):
        for at from 0 <= at < columns by LANES:
            value = vload_some(x + row * row_step + at, columns - at)
            largest, faults = vat_least(vabs(value), largest), faults + (value - value)
    return vlargest(largest) if vsum(faults) == 0 else INFINITY


cdef inline double largest_packed(const Matmul* product, const real* right, idx term,
                                  idx column) noexcept nogil:
    """Bound the sizes in a packed factor, from this term and this panel's column on."""
    cdef idx padded = round_up(product.columns, LANES), first, depth
    cdef double largest = 0
    for first from term - term % product.slab <= first < product.depth by product.slab:
        depth = min(product.slab, product.depth - first)
        largest = max(largest, largest_size(right + first * padded + column * depth, 1, 0,
                                            (padded - column) * depth, 1))
    return largest
