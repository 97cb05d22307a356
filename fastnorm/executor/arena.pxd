# What changes with the lengths: the value of every expression, and where each buffer lies in the arena.

from libc.math cimport floorf
from libc.stdint cimport int64_t
from libc.string cimport memmove

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)

# The rows of a tape. Numbers are held in registers, and rows name them by their places.
cdef enum Operation:
    ADD, MULTIPLY, DIVIDE, SCALE, IS_ZERO, IS_NOT_ZERO, IS_NOT_NEGATIVE

cdef struct Row:
    int64_t operation, result, a, b

# A buffer of the arena starts or ends its life.
cdef struct Event:
    int64_t buffer, size, ends

cdef struct Gap:
    int64_t start, stop


cdef inline bint evaluate(const Row* row, Py_ssize_t rows, int64_t* registers) noexcept nogil:
    """Returns False if a guard fails, or if a number is past all use."""
    cdef int64_t a, b
    cdef int64_t* result
    cdef double scaled
    cdef Py_ssize_t _number
    for _number in range(rows):
        a, b, result = registers[row.a], registers[row.b], registers + row.result
        if row.operation == MULTIPLY:
            if multiply_overflows(a, b, result):
                return False
        elif row.operation == ADD:
            if add_overflows(a, b, result):
                return False
        elif row.operation == DIVIDE:
            if b == 0 or (b == -1 and multiply_overflows(a, b, result)):
                return False
            result[0] = a // b - (a % b != 0 and (a < 0) != (b < 0))
        elif row.operation == SCALE:
            scaled = floorf(<float>a * <float>(<double*>registers)[row.b])
            if not -1e18 < scaled < 1e18:
                return False
            result[0] = <int64_t>scaled
        elif not (a == 0 if row.operation == IS_ZERO else a != 0 if row.operation == IS_NOT_ZERO else a >= 0):
            return False
        row += 1
    return True


cdef inline int64_t lay_out(const Event* event, Py_ssize_t events, const int64_t* registers, int64_t* offsets,
                            Gap* gaps) noexcept nogil:
    """First fit. Returns the arena's size. `gaps` has room for one more than there are buffers."""
    cdef int64_t size, start, most = 0, far = <int64_t>1 << 61
    cdef Py_ssize_t count = 1, at, _number
    gaps[0] = Gap(0, 2 * far)
    for _number in range(events):
        size, at = (min(registers[event.size], far) + 63) // 64 * 64, 0
        if size and not event.ends:
            while gaps[at].stop - gaps[at].start < size:
                at += 1
            offsets[event.buffer] = gaps[at].start
            gaps[at].start += size
            most = max(most, gaps[at].start)
            if most >= far:
                return most
            if gaps[at].start == gaps[at].stop:
                count -= 1
                memmove(gaps + at, gaps + at + 1, (count - at) * sizeof(Gap))
        elif size:
            start = offsets[event.buffer]
            while gaps[at].stop < start:
                at += 1
            if gaps[at].stop == start and gaps[at + 1].start == start + size:
                gaps[at + 1].start = gaps[at].start
                count -= 1
                memmove(gaps + at, gaps + at + 1, (count - at) * sizeof(Gap))
            elif gaps[at].stop == start:
                gaps[at].stop += size
            elif gaps[at].start == start + size:
                gaps[at].start = start
            else:
                memmove(gaps + at + 1, gaps + at, (count - at) * sizeof(Gap))
                gaps[at] = Gap(start, start + size)
                count += 1
        event += 1
    return most
