# The paired product's inner loop for 16 registers, which have no room for the factors of paired.pxd's.
#
# All terms are paired for a panel's first vector of columns, and none for its second. The factors of a pair
# can then take the registers of a1 and a2. On Zen 3, three multiplications and two additions for each row
# take a sixth less time than four multiplications.
#
# A group of rows lies as [vector of pairs][row][a1, a2][lane]. One stream is fetched sooner than ten are.

from fastnorm._native.common.product cimport BLOCK_VECTORS, MOST_TERMS
from fastnorm._native.simd.vector cimport LANES, idx, prefetch_far, real, vec, vfma, vload, vsplat

cdef extern from * nogil:
    """
    /* Five rows take all 16 registers, and left to itself the compiler spills some sums.
       Without __inline__ it takes the statement for too long to unroll. */
    FN_INLINE void add_pair_and_plain(vec *sums, const real *a, const vec *b1, const vec *b2) {
    #if defined(FN_AVX2) && !IS_DOUBLE
        vec x, y, paired = sums[0], plain = sums[1];
        __asm__ volatile __inline__(
            "vbroadcastss %4, %2; vbroadcastss %5, %3; vfmadd231ps %2, %7, %1; vfmadd231ps %3, %9, %1;"
            "vaddps %2, %8, %2; vaddps %3, %6, %3; vfmadd231ps %2, %3, %0"
            : "+x"(paired), "+x"(plain), "=&x"(x), "=&x"(y)
            : "m"(a[0]), "m"(a[LANES]), "x"(b1[0]), "x"(b1[1]), "x"(b2[0]), "x"(b2[1]));
        sums[0] = paired, sums[1] = plain;
    #else
        sums[1] = vfma(vsplat(a[LANES]), b2[1], vfma(vsplat(a[0]), b1[1], sums[1]));
        sums[0] = vfma(vsplat(a[0]) + b2[0], vsplat(a[LANES]) + b1[0], sums[0]);
    #endif
    }
    """
    void add_pair_and_plain(vec* sums, const real* a, const vec* b1, const vec* b2)

cdef enum:
    BY_COLUMNS = BLOCK_VECTORS == 2

# A group of rows and a panel, over one slab.
cdef struct Factors:
    const real* left
    const real* right
    idx group, depth  # the group may have fewer rows than are summed
    const char* ahead
    idx ahead_step  # for each pair


cdef inline idx odd_term_at(idx group) noexcept nogil:
    """The last term of an odd depth lies after the room for all pairs."""
    return group * MOST_TERMS


cdef inline void add_pair(int rows, int vectors, vec* sums, const real* left, const real* right,
                          const real* second) noexcept nogil:
    cdef vec b1[2]
    cdef vec b2[2]
    cdef const real* a
    cdef int i
    for i in range(vectors):
        b1[i], b2[i] = vload(right + i * LANES), vload(second + i * LANES)
    for i in range(rows):
        a = left + 2 * i * LANES
        if vectors == 2:
            add_pair_and_plain(sums + 2 * i, a, b1, b2)
        else:
            sums[i] = vfma(vsplat(a[0]) + b2[0], vsplat(a[LANES]) + b1[0], sums[i])


cdef inline void sum_by_columns(int rows, int vectors, vec* sums, Factors given) noexcept nogil:
    cdef idx pairs = given.depth >> 1, width = vectors * LANES, fetched = LANES // 4 * given.ahead_step
    cdef const real* left = given.left
    cdef const real* right = given.right
    cdef const real* second = right + pairs * width
    cdef const real* stop = right + (pairs - pairs % LANES) * width
    cdef const char* ahead = given.ahead
    cdef int i, j
    while right != stop:
        for i in range(LANES):
            add_pair(rows, vectors, sums, left + i, right + i * width, second + i * width)
        for i in range(4):
            prefetch_far(ahead + i * fetched)
        left, ahead = left + 2 * given.group * LANES, ahead + 4 * fetched
        right, second = right + LANES * width, second + LANES * width
    stop = given.right + pairs * width
    while right != stop:
        add_pair(rows, vectors, sums, left, right, second)
        left, right, second = left + 1, right + width, second + width
    if given.depth & 1:
        left = given.left + odd_term_at(given.group)
        for i in range(rows):
            for j in range(vectors):
                sums[i * vectors + j] = vfma(vsplat(left[2 * i * LANES]), vload(second + j * LANES),
                                             sums[i * vectors + j])
