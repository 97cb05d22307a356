# Cython's view of vector.h. It is told that the vector types are doubles, so that it passes
# arithmetic on them through to C. A scalar literal must go through vsplat: bare, it is a double.

cdef extern from "simd/vector.h" nogil:
    ctypedef Py_ssize_t idx
    ctypedef Py_ssize_t lane
    ctypedef double real
    ctypedef double vec
    ctypedef double wide
    ctypedef struct elem:
        pass
    ctypedef struct wide_sum:
        pass

    enum:
        LANES
        REGISTERS
        IS_DOUBLE
        IS_HALF
        GATHERS_PAIRS
        CACHE_LINE
        LINE_ELEMS

    bint likely "FN_LIKELY"(bint)
    void prefetch(const void*)
    void prefetch_far(const void*)

    vec vsplat(real)
    vec vzero()
    vec vkeep(vec, idx count)
    vec vless(vec a, vec b, vec yes, vec no)
    vec vfma(vec, vec, vec)
    vec vat_least(vec floor, vec)
    vec vmax(vec, vec)
    vec vrelu(vec)
    vec vsqrt(vec)
    vec vabs(vec)
    vec vto_exponent(vec)
    wide vwiden(vec)
    vec vnarrow(wide)
    wide_sum vstart_sum(vec)
    wide_sum vadd_to_sum(wide_sum, vec)
    vec vfinish_sum(wide_sum)

    vec vload(const real*)
    vec vload_some(const real*, idx count)
    void vstore(real*, vec)
    vec vget(const elem*, idx count)
    void vput(elem*, vec, idx count)
    void vwrite(elem*, vec, idx count, bint stream)
    vec vget_lanes(const elem*, idx low, idx high)
    vec vget_spaced(const elem*, idx step, idx count)
    void vput_spaced(elem*, idx step, vec, idx count)
    void stream_fence()
    real get(const elem*)
    void put(elem*, real)

    real vfirst(vec)
    real vsum(vec)
    vec vsums(vec* rows)
    real vlargest(vec)
    vec vunzip(vec, vec, bint odd)
    vec vpartners(vec)
    vec vevens(vec)
    vec vdoubled(vec)
    vec vload_strided(const real*, idx step)
    vec vgather(const real*, const lane* at)
    void vgather_pairs(const real*, const lane* at, vec* firsts, vec* seconds)
    vec vgather_near(const real*, const lane* at, int vectors)
    void vtranspose(vec* rows)
