# Floats as rotated bytes, in the form of layout.pxd.
#
# Rows and weights are rotated alike, which leaves their product as it was but spreads a large term over its
# whole block (as in QuaRot, Ashkboos and others, 2024). Each chunk is multiplied by random signs and by a
# Hadamard matrix, and then the chunks are mixed. A block that is not finite gets NaN as its scale.

from libc.math cimport INFINITY, NAN, sqrt

from fastnorm._native.common.counting cimport ceil_div
from fastnorm._native.common.product cimport PANEL
from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint, vxor
from fastnorm._native.simd.bytes cimport vbutterfly, vfour_bytes, vpeak
from fastnorm._native.simd.integer cimport BYTE_DOT_IS_SIGNED, BYTE_DOT_SATURATES, vround_low
from fastnorm._native.simd.tiles cimport BYTE_STEP
from fastnorm._native.simd.vector cimport (
    LANES, idx, prefetch_far, real, vabs, vat_least, vec, vfma, vload, vload_some, vsplat, vsqrt, vstore,
    vsum, vsums, vzero)
from fastnorm.blas.rotated.layout cimport (
    CHUNK, GROUP_LENGTH, LEAST_MULTIPLIER, MOST_CHUNKS, MOST_MULTIPLIER, MULTIPLIER_BITS, PAIR_LARGEST,
    ROW_LARGEST, ROW_PITCH, RUN_WORDS, SCALE_AT, WEIGHT_LARGEST, block_words, words_in)

cdef enum:
    # So many rows take each stage in turn, which hides its latency.
    ROWS_TOGETHER = 4
    MOST_GROUPS = 2 * SCALE_AT // RUN_WORDS

# Each is still spread over the lanes.
cdef struct Sizes:
    vec term  # the largest
    vec energy  # the sum of all squares
    vec group  # the largest sum of a group's squares

cdef struct FloatRow:
    const real* terms
    const real* centre  # may be null


cdef inline void mix_terms(vec* values, int distance) noexcept nogil:
    """Each term of a chunk and its partner `distance` away become their sum and their difference."""
    cdef int apart = distance // LANES, i
    for i in range(CHUNK // LANES):
        if not apart:
            values[i] = vbutterfly(values[i], distance)
        elif not i & apart:
            values[i], values[i | apart] = values[i] + values[i | apart], values[i] - values[i | apart]


cdef inline void rotate_chunk(real* to, const real* x, const real* centre, const real* factors,
                              idx terms) noexcept nogil:
    cdef vec values[16]  # a chunk, at 4 lanes
    cdef int count = CHUNK // LANES, i
    for i in range(count):
        values[i] = vload_some(x + i * LANES, terms - i * LANES) if i * LANES < terms else vzero()
    if centre:
        for i in range(count):
            values[i] = values[i] - vload(centre + i * LANES)
    for i in range(count):
        values[i] = values[i] * vload(factors + i * LANES)
    # The compiler would not unroll a loop over these.
    mix_terms(values, 1)
    mix_terms(values, 2)
    mix_terms(values, 4)
    mix_terms(values, 8)
    mix_terms(values, 16)
    mix_terms(values, 32)
    for i in range(count):
        vstore(to + i * LANES, values[i])


cdef inline void mix_chunks(real* terms, int chunks) noexcept nogil:
    """Two chunks are turned by 45 degrees. More are reflected, which for four is a Hadamard matrix too."""
    cdef vec values[MOST_CHUNKS]
    cdef vec total
    cdef int k, i
    for k from 0 <= k < CHUNK by LANES:
        for i in range(chunks):
            values[i] = vload(terms + i * CHUNK + k)
        total = values[0]
        for i in range(1, chunks):
            total = total + values[i]
        if chunks == 2:
            vstore(terms + k, total * vsplat(sqrt(0.5)))
            vstore(terms + CHUNK + k, (values[0] - values[1]) * vsplat(sqrt(0.5)))
        for i in range(chunks if chunks > 2 else 0):
            vstore(terms + i * CHUNK + k, vfma(total, vsplat(-2.0 / chunks), values[i]))


cdef inline Sizes sizes_of(const real* terms, idx count) noexcept nogil:
    """Where groups count, two vectors are one."""
    cdef vec squares[LANES]
    cdef vec first, second, largest = vzero(), energy = vzero(), group = vzero()
    cdef idx k
    cdef int i
    for k from 0 <= k < count by 2 * LANES * LANES:
        for i in range(LANES):
            squares[i] = vzero()
            if k + 2 * i * LANES < count:
                first, second = vload(terms + k + 2 * i * LANES), vload(terms + k + (2 * i + 1) * LANES)
                largest = vat_least(largest, vat_least(vabs(first), vabs(second)))
                squares[i] = vfma(first, first, second * second)
        first = vsums(squares)
        energy, group = energy + first, vat_least(group, first)
    return Sizes(largest, energy, group)


cdef inline real finest_step(Sizes sizes, int largest) noexcept nogil:
    cdef vec step = sizes.term * vsplat(1.0 / largest)
    if BYTE_DOT_SATURATES:
        step = vat_least(step, vsqrt(sizes.group) * vsplat(1.0 / <double>GROUP_LENGTH))
    return vpeak(step)


cdef inline outlined measure_widely(real* step, real* unit, real* terms, idx count,
                                    int largest) noexcept nogil:
    """Divide terms whose squares overflow or vanish by a `unit`, and measure them again."""
    cdef Sizes sizes = sizes_of(terms, count)
    cdef real energy = vsum(sizes.energy), term = vpeak(sizes.term)
    cdef idx k
    if energy != energy or term == INFINITY:
        step[0], unit[0] = 1, NAN
    elif term < 2e-38:
        step[0], unit[0] = 1, 0
    else:
        for k from 0 <= k < count by LANES:
            vstore(terms + k, vload(terms + k) / vsplat(term))
        step[0], unit[0] = finest_step(sizes_of(terms, count), largest), term


cdef inline outlined rotate_block(real* to, const real* x, const real* centre, const real* factors,
                                  idx terms) noexcept nogil:
    cdef idx whole = terms // CHUNK * CHUNK, chunks = ceil_div(terms, CHUNK), k
    for k from 0 <= k < whole by CHUNK:
        rotate_chunk(to + k, x + k, centre + k if centre else NULL, factors + k, CHUNK)
    if whole < terms:
        rotate_chunk(to + whole, x + whole, centre + whole if centre else NULL, factors + whole,
                     terms - whole)
    if chunks == 4:
        mix_chunks(to, 4)
    elif chunks == 3:
        mix_chunks(to, 3)
    elif chunks == 2:
        mix_chunks(to, 2)


cdef inline void measure(real* step, real* unit, real* terms, idx count, int largest) noexcept nogil:
    """Find the finest step that the terms may be rounded to. Times `unit`, it is the block's scale."""
    cdef Sizes sizes = sizes_of(terms, count)
    step[0], unit[0] = finest_step(sizes, largest), 1
    if not 1e-28 < vsum(sizes.energy) < INFINITY:
        measure_widely(step, unit, terms, count, largest)


cdef inline vec bytes_of(const real* terms, vec inverse, int zero) noexcept nogil:
    cdef vec values[4]
    cdef int i
    for i in range(4):
        values[i] = vfma(vload(terms + i * LANES), inverse, vround_low(vsplat(zero)))
    return vfour_bytes(values[0], values[1], values[2], values[3])


cdef inline void round_row(real* to, real* terms, idx words, real step, const real* ahead) noexcept nogil:
    cdef vec inverse = vsplat(1) / vsplat(step)
    cdef idx k, line
    for k from 0 <= k < words by LANES:
        if BYTE_DOT_IS_SIGNED:
            vstore(to + k, vxor(bytes_of(terms + 4 * k, inverse, 128), vint(<int>0x80808080u)))
        else:
            vstore(to + k, bytes_of(terms + 4 * k, inverse, ROW_LARGEST))
        for line from 0 <= line < 4 * LANES by 16:
            prefetch_far(ahead + 4 * k + line)


cdef inline outlined rotate_rows(real* to, idx block_pitch, const FloatRow* rows, idx count,
                                 const real* factors, idx depth, idx block, idx ahead) noexcept nogil:
    """Quantize ``(terms - centre) * factors`` of up to ROWS_TOGETHER rows, and fetch those `ahead` on."""
    cdef vec room[ROWS_TOGETHER * SCALE_AT]  # enough at 4 lanes
    cdef real* rotated = <real*>&room[0]
    cdef real steps[ROWS_TOGETHER]
    cdef real units[ROWS_TOGETHER]
    cdef idx first, terms, words, i
    for first from 0 <= first < depth by block:
        terms = min(block, depth - first)
        words = words_in(terms)
        for i in range(count):
            rotate_block(rotated + i * block, rows[i].terms + first,
                         rows[i].centre + first if rows[i].centre else NULL, factors + first, terms)
        for i in range(count):
            measure(&steps[i], &units[i], rotated + i * block, 4 * words, ROW_LARGEST)
        for i in range(count):
            round_row(to + i * ROW_PITCH, rotated + i * block, words, steps[i], rows[i].terms + first + ahead)
            to[i * ROW_PITCH + SCALE_AT] = steps[i] * units[i]
        to += block_pitch


cdef inline real step_for_group(const real* terms) noexcept nogil:
    """Find the finest step for a group of weights, which is two vectors."""
    cdef vec first = vload(terms), second = vload(terms + LANES)
    cdef vec step = vat_least(vat_least(vabs(first), vabs(second)) * vsplat(1.0 / <double>WEIGHT_LARGEST),
                              vabs(first + second) * vsplat(1.0001 / <double>PAIR_LARGEST))
    cdef vec length = vsqrt(vsplat(vsum(vfma(first, first, second * second))))
    return vpeak(vat_least(step, length * vsplat(1.0 / <double>GROUP_LENGTH)))


cdef inline real divide_groups(real* terms, idx count, unsigned* multipliers, real step) noexcept nogil:
    """Divide each group by its multiplier, and return the step that they all may then be rounded to."""
    cdef real steps[MOST_GROUPS]
    cdef idx groups = count // (2 * LANES), group, k
    cdef real wanted
    for group in range(groups):
        steps[group] = step_for_group(terms + 2 * LANES * group)
        step = max(step, steps[group])
    step /= <real>MOST_MULTIPLIER
    for group in range(groups):
        wanted = steps[group] / step + 1
        multipliers[group] = max(<int>(wanted if wanted < <real>MOST_MULTIPLIER else <real>MOST_MULTIPLIER),
                                 <int>LEAST_MULTIPLIER)
        for k from 2 * LANES * group <= k < 2 * LANES * (group + 1) by LANES:
            vstore(terms + k, vload(terms + k) / vsplat(multipliers[group]))
    return step


cdef inline void write_multipliers(unsigned* to, const unsigned* multipliers, idx runs) noexcept nogil:
    cdef idx run
    for run in range(runs):
        to[run * (RUN_WORDS + 1) * PANEL] |= (multipliers[2 * run] | multipliers[2 * run + 1] << 16) & (
            <unsigned>MULTIPLIER_BITS)


cdef inline void write_runs(unsigned* to, idx column, const unsigned* words, idx count) noexcept nogil:
    """Write a column's words, which are 128 too high, and their excesses into its panel."""
    cdef idx run = RUN_WORDS if BYTE_DOT_SATURATES else count, first, k, within
    cdef unsigned zero = 0 if BYTE_DOT_IS_SIGNED else <int>ROW_LARGEST, halves, low, high
    for first from 0 <= first < count by run:
        halves = 0
        for k in range(run):
            halves += (words[first + k] & 0xff00ffu) + (words[first + k] >> 8 & 0xff00ffu)
            within = k % BYTE_STEP
            to[(k + 1 - within) * PANEL + column * BYTE_STEP + within] = words[first + k] ^ 0x80808080u
        low, high = (256 * run - (halves & 0xffffu)) * zero, (256 * run - (halves >> 16)) * zero
        to[column] = low & 0xffffu | high << 16 if BYTE_DOT_SATURATES else low + high
        to += (run + 1) * PANEL


cdef inline outlined quantize_column(real* to, idx column, const real* x, const real* factors, idx depth,
                                     idx block) noexcept nogil:
    cdef real terms[MOST_CHUNKS * CHUNK]
    cdef unsigned words[SCALE_AT]
    cdef unsigned multipliers[MOST_GROUPS]
    cdef real unit, step
    cdef idx first, count, k
    for first from 0 <= first < depth by block:
        rotate_block(terms, x + first, NULL, factors + first, min(block, depth - first))
        count = words_in(min(block, depth - first))
        measure(&step, &unit, terms, 4 * count, WEIGHT_LARGEST)
        if BYTE_DOT_SATURATES:
            step = divide_groups(terms, 4 * count, multipliers, step)
        for k from 0 <= k < count by LANES:
            vstore(<real*>&words[k], bytes_of(terms + 4 * k, vsplat(1) / vsplat(step), 128))
        to[column] = step * unit
        write_runs(<unsigned*>to + PANEL, column, words, count)
        if BYTE_DOT_SATURATES:
            write_multipliers(<unsigned*>to + PANEL + column, multipliers, count // RUN_WORDS)
        to += block_words(4 * count) * PANEL
