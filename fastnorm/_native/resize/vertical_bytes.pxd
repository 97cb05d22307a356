# The vertical pass of a filtered resize of uint8: a row of the result is a sum of rows of bytes.

from libc.stdint cimport int16_t, int32_t
from libc.string cimport memcpy

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.resize.filter_taps cimport LINEAR, AxisFilter, Taps
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint
from fastnorm._native.simd.pixels cimport (
    vadd_share, vdot_pairs, vhigh_pairs, vjoin_bytes, vjoin_shares, vpairs, vunsigned_bytes)
from fastnorm._native.simd.vector cimport idx, prefetch, real, vec, vload, vstore


cdef inline bint sums_in_shorts(const AxisFilter* kind) noexcept nogil:
    """Without negative weights, 8.8 bits hold a sum. Each product then loses up to 1/256 of a level."""
    return kind.radius == LINEAR and kind.pitch <= 128


cdef inline vec bytes_at(const char* row, idx at) noexcept nogil:
    prefetch(row + at + 384)
    return vload(<const real*>(row + at))


cdef inline void sum_fixed_point(char* to, const char** rows, Taps taps, idx last) noexcept nogil:
    cdef int32_t* weights = <int32_t*>(rows + taps.count)
    cdef vec even[4]
    cdef vec odd[4]
    cdef idx at[4]
    cdef idx whole = sizeof(vec), count = 0, start, tap
    cdef vec value
    cdef int i
    for tap in range(taps.count):
        rows[count], weights[count] = rows[tap], 0x10001u * min(<unsigned>(taps.weights[tap] * 65536), 65535u)
        count += weights[count] != 0
    for start from 0 <= start < last + whole by 4 * whole:
        for i in range(4):
            at[i] = min(start + i * whole, last)
            even[i] = odd[i] = vint(0x10001 * (128 + count // 2))
        for tap in range(count):
            for i in range(4):
                value = bytes_at(rows[tap], at[i])
                even[i] = vadd_share(even[i], value, False, vint(weights[tap]))
                odd[i] = vadd_share(odd[i], value, True, vint(weights[tap]))
        for i in range(4):
            vstore(<real*>(to + at[i]), vjoin_shares(even[i], odd[i]))


cdef inline void sum_pairs(char* to, const char** rows, Taps taps, idx last, int shift) noexcept nogil:
    cdef int16_t* weights = <int16_t*>(rows + taps.count + 1)
    cdef vec sums[4]
    cdef vec halves[2]
    cdef vec above, below
    cdef idx whole = sizeof(vec), start, at, tap
    cdef int i
    for tap in range(taps.count):
        weights[tap] = <int16_t>(taps.weights[tap] * (1 << shift))
    rows[taps.count], weights[taps.count] = rows[0], 0
    for start from 0 <= start < last + whole by whole:
        at = min(start, last)
        for i in range(4):
            sums[i] = vint(1 << (shift - 1))
        for tap from 0 <= tap < taps.count by 2:
            above = vload(<const real*>(rows[tap] + at))
            below = vload(<const real*>(rows[tap + 1] + at))
            halves[0], halves[1] = vpairs(above, below), vhigh_pairs(above, below)
            for i in range(4):
                sums[i] = vdot_pairs(sums[i], vunsigned_bytes(halves[i // 2], i % 2),
                                     vint((<int32_t*>(weights + tap))[0]))
        vstore(<real*>(to + at), vjoin_bytes(sums, shift))


cdef inline void sum_few(char* to, const char** rows, Taps taps, idx count,
                         const AxisFilter* kind) noexcept nogil:
    """Sums less than a vector of bytes, with the bits of the two functions above."""
    cdef int shift = 8 if sums_in_shorts(kind) else kind.places, total, weight, used
    cdef idx at, tap
    for at in range(count):
        total, used = 1 << (shift - 1), 0
        for tap in range(taps.count):
            weight = <int>(taps.weights[tap] * (1 << kind.places))
            total += min(weight, 65535) * <unsigned char>rows[tap][at] >> (kind.places - shift)
            used += weight != 0
        to[at] = clamp((total + (used // 2 if shift == 8 else 0)) >> shift, 0, 255)


cdef inline outlined write_byte_row(char* out, const char** rows, Taps taps, idx count,
                                    const AxisFilter* kind) noexcept nogil:
    """After `rows` there is room for one more, and for the weights."""
    cdef idx last = count - <idx>sizeof(vec)
    if taps.count == 1:
        memcpy(out, rows[0], count)
    elif last < 0:
        sum_few(out, rows, taps, count, kind)
    elif sums_in_shorts(kind):
        sum_fixed_point(out, rows, taps, last)
    else:
        sum_pairs(out, rows, taps, last, kind.places)
