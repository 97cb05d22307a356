# Cython's view of bits.h.

from fastnorm._native.simd.vector cimport lane, vec

cdef extern from "simd/bits.h" nogil:
    vec vand(vec, vec)
    vec vor(vec, vec)
    vec vxor(vec, vec)
    vec vsign_bit(vec)
    vec vis_less(vec, vec)
    vec vis_at_most(vec, vec)
    vec vis_equal(vec, vec)
    vec vis_unequal(vec, vec)
    vec vselect(vec mask, vec yes, vec no)
    bint vany(vec mask)
    vec vat_most(vec ceiling, vec)
    vec vmin(vec, vec)
    vec vexponent_field(vec)

    vec vint(lane)
    vec vint_add(vec, vec)
    vec vint_subtract(vec, vec)
    vec vint_multiply(vec, vec)
    vec vint_is_less(vec, vec)
    vec vint_is_equal(vec, vec)
