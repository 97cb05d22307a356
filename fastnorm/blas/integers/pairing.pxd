# Where the product of int16 pairs its words, as blas/paired.pxd does with floats.
#
# Zen adds integers in twice as many units as multiply them. Without VNNI the sums keep those busy, and only a
# loop scheduled by hand gains from pairs, by 7%. The sums may wrap on the way, and still end right.

from fastnorm._native.platform.vendor cimport cpu_is_amd
from fastnorm._native.simd.integer cimport vdot_pairs  # no-cython-lint: it brings in the header
from fastnorm._native.simd.vector cimport idx, vec

cdef extern from * nogil:
    """
    #if defined(FN_VNNI) && defined(FN_AVX512)
    #define HAS_WIDE_VNNI 1
    #else
    #define HAS_WIDE_VNNI 0
    #endif
    #define vadd_halves(a, b) ((vec)((fn_shorts)(a) + (fn_shorts)(b)))
    #define vsubtract_halves(a, b) ((vec)((fn_shorts)(a) - (fn_shorts)(b)))
    """
    const bint HAS_WIDE_VNNI
    vec vadd_halves(vec, vec)
    vec vsubtract_halves(vec, vec)


cdef inline bint pairs_words() noexcept nogil:
    return HAS_WIDE_VNNI and cpu_is_amd()


cdef inline idx pairs_among(idx words) noexcept nogil:
    """So many of a block's first words are paired with the next so many. The last third stays plain."""
    return words // 3
