# Works out what changes with the lengths: each expression's value, and each buffer's place in the arena.

from libc.math cimport floorf
from libc.stdint cimport int64_t
from libc.string cimport memmove

cdef extern from * nogil:
    bint add_overflows "__builtin_add_overflow"(int64_t, int64_t, int64_t*)
    bint multiply_overflows "__builtin_mul_overflow"(int64_t, int64_t, int64_t*)

cdef enum Operation:
    ADD, MULTIPLY, DIVIDE, SCALE, IS_ZERO, IS_NOT_ZERO, IS_NOT_NEGATIVE

# Its result and its two operands are the places of registers.
cdef struct Instruction:
    int64_t operation, result, a, b

# A buffer of the arena starts or ends its life.
cdef struct LifetimeEvent:
    int64_t buffer, size, ends

cdef struct Gap:
    int64_t start, stop

# A part of the arena that holds one buffer at a time.
cdef struct Slot:
    int64_t size
    int64_t freed_at  # the number of the event, or BUSY

cdef enum:
    BUSY = -1
    MOST_SLOTS = 64
    # A larger arena does not stay in the caches.
    MOST_SLOT_BYTES = 48 << 20


cdef inline bint guard_holds(int64_t operation, int64_t value) noexcept nogil:
    return value == 0 if operation == IS_ZERO else value != 0 if operation == IS_NOT_ZERO else value >= 0


cdef inline bint evaluate(const Instruction* instruction, Py_ssize_t count,
                          int64_t* registers) noexcept nogil:
    """Return False if a guard fails or a number overflows."""
    cdef int64_t a, b
    cdef int64_t* result
    cdef double scaled
    cdef Py_ssize_t _number
    for _number in range(count):
        a, b, result = registers[instruction.a], registers[instruction.b], registers + instruction.result
        if instruction.operation == MULTIPLY:
            if multiply_overflows(a, b, result):
                return False
        elif instruction.operation == ADD:
            if add_overflows(a, b, result):
                return False
        elif instruction.operation == DIVIDE:
            if b == 0 or (b == -1 and multiply_overflows(a, b, result)):
                return False
            result[0] = a // b - (a % b != 0 and (a < 0) != (b < 0))
        elif instruction.operation == SCALE:
            scaled = floorf(<float>a * <float>(<double*>registers)[instruction.b])
            if not -1e18 < scaled < 1e18:
                return False
            result[0] = <int64_t>scaled
        elif not guard_holds(instruction.operation, a):
            return False
        instruction += 1
    return True


cdef inline int64_t half_of(int64_t size) noexcept nogil:
    """It is rounded up to whole cache lines."""
    return (size + 127) // 128 * 64


cdef inline bint suits_better(Slot slot, Slot other, int64_t size) noexcept nogil:
    """The best slot is the smallest that is large enough, or else the largest; of equals, the warmest."""
    if slot.size == other.size:
        return slot.freed_at > other.freed_at
    return slot.size > other.size if other.size < size else size <= slot.size < other.size


cdef inline int64_t centre_in_slots(const LifetimeEvent* events, Py_ssize_t count, const int64_t* registers,
                                    int64_t* offsets, int64_t* slot_of, int64_t most) noexcept nogil:
    """Return the arena's size. If it needs too many slots or over `most` bytes, place nothing and return -1.

    The first threads write the first half of a buffer. So if buffers that share memory have one centre,
    either half stays in the same cores' caches.
    """
    cdef Slot slots[MOST_SLOTS]
    cdef int64_t centres[MOST_SLOTS]
    cdef int64_t size, total = 0
    cdef Py_ssize_t used = 0, number, at, best
    for number in range(count):
        if events[number].ends:
            slots[slot_of[events[number].buffer]].freed_at = number
            continue
        size, best = registers[events[number].size], used
        for at in range(used):
            if slots[at].freed_at != BUSY and (best == used or suits_better(slots[at], slots[best], size)):
                best = at
        if best == MOST_SLOTS:
            return -1
        slots[best] = Slot(size if best == used else max(size, slots[best].size), BUSY)
        slot_of[events[number].buffer], used = best, max(used, best + 1)
    for at in range(used):
        centres[at] = total + half_of(slots[at].size)
        total = centres[at] + half_of(slots[at].size)
    if total > most:
        return -1
    for number in range(count):
        if not events[number].ends:
            at = events[number].buffer
            offsets[at] = centres[slot_of[at]] - half_of(registers[events[number].size])
    return total


cdef inline int64_t fit_first(const LifetimeEvent* event, Py_ssize_t events, const int64_t* registers,
                              int64_t* offsets, Gap* gaps) noexcept nogil:
    cdef int64_t size, start, peak = 0, too_large = <int64_t>1 << 61
    cdef Py_ssize_t count = 1, at, _number
    gaps[0] = Gap(0, 2 * too_large)
    for _number in range(events):
        size, at = (min(registers[event.size], too_large) + 63) // 64 * 64, 0
        if size and not event.ends:
            while gaps[at].stop - gaps[at].start < size:
                at += 1
            offsets[event.buffer] = gaps[at].start
            gaps[at].start += size
            peak = max(peak, gaps[at].start)
            if peak >= too_large:
                return peak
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
    return peak


cdef inline int64_t lay_out(const LifetimeEvent* events, Py_ssize_t count, const int64_t* registers,
                            int64_t* offsets, Gap* gaps) noexcept nogil:
    """Place the buffers, and return the arena's size. `gaps` has room for one more than those."""
    cdef int64_t least = fit_first(events, count, registers, offsets, gaps), size
    if least > MOST_SLOT_BYTES:
        return least
    # The gaps are done with, so their room holds each buffer's slot.
    size = centre_in_slots(events, count, registers, offsets, <int64_t*>gaps, 4 * least // 3)
    return least if size < 0 else size
