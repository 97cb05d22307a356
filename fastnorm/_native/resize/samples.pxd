# Loads and stores of the types that a filtered resize takes. All are summed as reals.

from fastnorm._native.runtime.job cimport BFLOAT16, FLOAT16, FLOAT32, UINT16, UINT8, ElementType
from fastnorm._native.simd.bits cimport vat_most
from fastnorm._native.simd.halves cimport CONVERTS_HALVES, vget_halves, vput_halves
from fastnorm._native.simd.pixels cimport vget_samples, vput_samples
from fastnorm._native.simd.vector cimport (
    IS_DOUBLE, elem, idx, real, vat_least, vec, vload_some, vsplat, vwrite, vzero)


cdef inline bint is_half(ElementType type) noexcept nogil:
    return CONVERTS_HALVES and (type == FLOAT16 or type == BFLOAT16)


cdef inline bint is_integer(ElementType type) noexcept nogil:
    return not IS_DOUBLE and (type == UINT8 or type == UINT16)


cdef inline idx sample_size(ElementType type) noexcept nogil:
    return sizeof(real) if IS_DOUBLE or type == FLOAT32 else 1 if type == UINT8 else 2


cdef inline vec clipped(vec value, ElementType type) noexcept nogil:
    return vat_most(vsplat(255 if type == UINT8 else 65535), vat_least(vzero(), value))


cdef inline vec load_samples(const char* source, ElementType type, idx count) noexcept nogil:
    if is_half(type):
        return vget_halves(source, 1, count, type == BFLOAT16)
    if is_integer(type):
        return vget_samples(source, sample_size(type), count)
    return vload_some(<const real*>source, count)


cdef inline void store_samples(char* to, ElementType type, vec value, idx count, bint stream) noexcept nogil:
    if is_half(type):
        vput_halves(to, value, count, type == BFLOAT16)
    elif is_integer(type):
        vput_samples(to, sample_size(type), clipped(value, type), count)
    else:
        vwrite(<elem*>to, value, count, stream)
