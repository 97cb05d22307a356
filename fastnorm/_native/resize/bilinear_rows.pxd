# The rows of a bilinear or nearest resize that lie between one pair of source rows.
#
# A vector's four weighted corners stay in registers for all those rows.

from fastnorm._native.resize.coordinates cimport Sources
from fastnorm._native.simd.pairs cimport vpermute
from fastnorm._native.simd.vector cimport (
    GATHERS_PAIRS, LANES, LINE_ELEMS, REGISTERS, elem, idx, lane, prefetch, real, vec, vfma, vgather,
    vgather_near, vgather_pairs, vget, vload, vsplat, vstore, vwrite)

cdef enum:
    MOST_VECTORS = 4

# With align_corners, the docs promise the order of operations. Otherwise each row's two corners are
# summed first, in the place of the left one.
cdef enum Blending:
    NEAREST, SUMMED, EXACT

# Adjacent rows of the result, from a block's first pixel on.
cdef struct OutputRows:
    const elem* above
    const elem* below
    elem* out
    idx rows, row_step
    const real* fractions
    bint stream

# Where each element of a block's row has its sources, if the lanes run along the row.
cdef struct LaneSources:
    lane* bases  # for each vector, where its sources start
    lane* before
    lane* after
    real* fraction
    int spread  # each vector's sources lie within this many vectors: 1, 2, 4, or 0 for more
    idx readable  # lanes of each of those
    idx adjoining  # so many elements, from the first on, have their two sources side by side


cdef inline int vectors_at_once(Blending blends) noexcept nogil:
    """So many vectors' corners fill no more than half the registers."""
    return REGISTERS // 8 if blends == EXACT else MOST_VECTORS


cdef inline void weigh_pair(vec* pair, vec left, vec right, vec fraction, Blending blends) noexcept nogil:
    left = left * (vsplat(1) - fraction)
    pair[0], pair[1] = left if blends == EXACT else vfma(right, fraction, left), right * fraction


cdef inline void write_vectors(elem* out, const vec* corners, real weight, int vectors, idx last_count,
                               Blending blends, bint stream) noexcept nogil:
    cdef vec fraction = vsplat(weight), rest = vsplat(1) - fraction, value
    cdef int i
    for i in range(vectors):
        value = corners[0]
        if blends == EXACT:
            value = value * rest + corners[1] * rest + corners[2] * fraction + corners[3] * fraction
        elif blends == SUMMED:
            value = vfma(corners[2], fraction, value * rest)
        vwrite(out + i * LANES, value, last_count if i == vectors - 1 else LANES, stream)
        corners += 4


cdef inline void write_columns(const OutputRows* to, idx at, const vec* corners, int vectors, idx last_count,
                               Blending blends) noexcept nogil:
    cdef elem* out = to.out + at
    cdef idx y = 0
    cdef real weight
    while True:
        weight = to.fractions[y] if blends else 0
        if to.stream:
            write_vectors(out, corners, weight, vectors, last_count, blends, True)
        else:
            write_vectors(out, corners, weight, vectors, last_count, blends, False)
        y, out = y + 1, out + to.row_step
        if y == to.rows:
            return


cdef inline vec pick(const vec* loaded, const lane* at, int spread) noexcept nogil:
    return vpermute(loaded[0], at) if spread == 1 else vgather_near(<const real*>loaded, at, spread)


cdef inline void permute_pair(vec* pair, const elem* row, const LaneSources* lanes, idx at, int spread,
                              Blending blends) noexcept nogil:
    cdef vec loaded[4]
    cdef int i
    row += lanes.bases[<size_t>at // LANES]
    for i in range(spread):
        loaded[i] = vget(row + i * LANES, lanes.readable if spread == 1 else LANES)
    pair[0] = pick(loaded, lanes.before + at, spread)
    if blends:
        weigh_pair(pair, pair[0], pick(loaded, lanes.after + at, spread), vload(lanes.fraction + at), blends)


cdef inline void gather_pair(vec* pair, const real* row, const LaneSources* lanes, idx at,
                             Blending blends) noexcept nogil:
    vgather_pairs(row + lanes.bases[<size_t>at // LANES], lanes.before + at, pair, pair + 1)
    weigh_pair(pair, pair[0], pair[1], vload(lanes.fraction + at), blends)


cdef inline void permute_corners(vec* corners, const OutputRows* to, const LaneSources* lanes, idx at,
                                 int spread, Blending blends) noexcept nogil:
    permute_pair(corners, to.above, lanes, at, spread, blends)
    if blends:
        permute_pair(corners + 2, to.below, lanes, at, spread, blends)


cdef inline void permute_rows(OutputRows to, LaneSources lanes, idx count, int spread,
                              Blending blends) noexcept nogil:
    cdef vec corners[4]
    cdef idx at = 0
    cdef real fraction = to.fractions[0] if blends else 0
    while GATHERS_PAIRS and blends and spread == 4 and to.rows == 1 and at + LANES <= lanes.adjoining:
        gather_pair(corners, <const real*>to.above, &lanes, at, blends)
        gather_pair(corners + 2, <const real*>to.below, &lanes, at, blends)
        write_vectors(to.out + at, corners, fraction, 1, LANES, blends, to.stream)
        at += LANES
    while to.rows == 1 and not to.stream and at + LANES <= count:
        permute_corners(corners, &to, &lanes, at, spread, blends)
        write_vectors(to.out + at, corners, fraction, 1, LANES, blends, False)
        at += LANES
    while at < count:
        permute_corners(corners, &to, &lanes, at, spread, blends)
        write_columns(&to, at, corners, 1, count - at, blends)
        at += LANES


cdef inline void enlarge_strip(OutputRows to, Sources rows, idx step, const LaneSources* lanes, idx at,
                               int vectors, idx last_count, Blending blends, bint stream) noexcept nogil:
    """Goes down a whole band that has more rows than its source, so lower corners become upper ones."""
    cdef vec corners[4 * MOST_VECTORS]
    cdef elem* out = to.out + at
    cdef idx above = -1, below = -1, sources = rows.after[to.rows - 1] - rows.before[0] + 1, y
    cdef int i
    for i in range(4 * vectors):
        corners[i] = vsplat(0)
    for y in range(to.rows):
        if rows.before[y] != above:
            above = rows.before[y]
            if blends and above == below:
                for i in range(vectors):
                    corners[4 * i], corners[4 * i + 1] = corners[4 * i + 2], corners[4 * i + 3]
            else:
                for i in range(vectors):
                    permute_pair(corners + 4 * i, to.above + above * step, lanes, at + i * LANES, 1, blends)
            below = rows.after[y]
            for i from 0 <= i < vectors by 2 * LINE_ELEMS // LANES:
                prefetch(to.above + (below + sources) * step + lanes.bases[<size_t>at // LANES + i])
            for i in range(vectors if blends else 0):
                permute_pair(corners + 4 * i + 2, to.above + below * step, lanes, at + i * LANES, 1, blends)
        for i from 0 <= i < (0 if stream else vectors) by LINE_ELEMS // LANES:
            prefetch(out + i * LANES + to.rows * to.row_step)
        write_vectors(out, corners, rows.fraction[y] if blends else 0, vectors, last_count, blends, stream)
        out += to.row_step


cdef inline void enlarge_band(OutputRows to, Sources rows, idx step, LaneSources lanes, idx count,
                              Blending blends) noexcept nogil:
    """`to` has all the band's rows, and the source's first as `above`."""
    cdef idx at = 0, last_count
    cdef int vectors = vectors_at_once(blends)
    cdef LaneSources whole = lanes
    whole.readable = LANES
    while lanes.readable == LANES and count - at > (vectors - 1) * LANES:
        last_count = count - at - (vectors - 1) * LANES
        if to.stream:
            enlarge_strip(to, rows, step, &whole, at, vectors, last_count, blends, True)
        else:
            enlarge_strip(to, rows, step, &whole, at, vectors, last_count, blends, False)
        at += vectors * LANES
    while count - at > LANES:
        enlarge_strip(to, rows, step, &lanes, at, 2, count - at - LANES, blends, False)
        at += 2 * LANES
    if at < count:
        enlarge_strip(to, rows, step, &lanes, at, 1, count - at, blends, False)


cdef inline void gather_row(real* to, idx pitch, const real* row, LaneSources lanes, idx count,
                            Blending blends) noexcept nogil:
    """Writes the weighted left corners to scratch and, `pitch` further on, the right ones."""
    cdef const real* source
    cdef vec pair[2]
    cdef idx at
    for at from 0 <= at < count by LANES:
        source = row + lanes.bases[<size_t>at // LANES]
        if blends and at + LANES <= lanes.adjoining:
            gather_pair(pair, row, &lanes, at, blends)
        elif blends:
            weigh_pair(pair, vgather(source, lanes.before + at), vgather(source, lanes.after + at),
                       vload(lanes.fraction + at), blends)
        else:
            pair[0] = vgather(source, lanes.before + at)
        if blends:
            vstore(to + pitch + at, pair[1])
        vstore(to + at, pair[0])


cdef inline void blend_kept(const OutputRows* to, const real* above, const real* below, idx pitch, idx at,
                            int vectors, idx count, Blending blends) noexcept nogil:
    cdef vec corners[4 * MOST_VECTORS]
    cdef int i
    for i in range(vectors):
        corners[4 * i] = vload(above + at + i * LANES)
        corners[4 * i + 1] = vload(above + pitch + at + i * LANES)
        corners[4 * i + 2] = vload(below + at + i * LANES)
        corners[4 * i + 3] = vload(below + pitch + at + i * LANES)
    write_columns(to, at, corners, vectors, count, blends)


cdef inline void blend_gathered(OutputRows to, const real* above, const real* below, idx pitch, idx first,
                                idx count, Blending blends) noexcept nogil:
    cdef int vectors = vectors_at_once(blends)
    cdef idx whole = count - count % (vectors * LANES), at
    for at from 0 <= at < whole by vectors * LANES:
        blend_kept(&to, above + first, below + first, pitch, at, vectors, LANES, blends)
    for at from whole <= at < count by LANES:
        blend_kept(&to, above + first, below + first, pitch, at, 1, count - at, blends)


cdef inline void blend_channels(const OutputRows* to, idx before, idx after, vec fraction, idx at,
                                int vectors, idx count, Blending blends) noexcept nogil:
    cdef vec corners[4 * MOST_VECTORS]
    cdef int i
    for i in range(vectors):
        corners[4 * i] = vget(to.above + before + at + i * LANES, count)
        if blends:
            weigh_pair(corners + 4 * i, corners[4 * i], vget(to.above + after + at + i * LANES, count),
                       fraction, blends)
            weigh_pair(corners + 4 * i + 2, vget(to.below + before + at + i * LANES, count),
                       vget(to.below + after + at + i * LANES, count), fraction, blends)
    write_columns(to, at, corners, vectors, count, blends)


cdef inline void blend_pixels(OutputRows to, Sources columns, idx pixels, idx channels, idx source_step,
                              idx out_step, Blending blends) noexcept nogil:
    """The lanes run along the channels."""
    cdef int vectors = vectors_at_once(blends)
    cdef idx whole = channels - channels % (vectors * LANES), x, before, after, at
    cdef vec fraction
    for x in range(pixels):
        before, after = columns.before[x] * source_step, columns.after[x] * source_step
        fraction = vsplat(columns.fraction[x] if blends else 0)
        for at from 0 <= at < whole by vectors * LANES:
            blend_channels(&to, before, after, fraction, at, vectors, LANES, blends)
        for at from whole <= at < channels by LANES:
            blend_channels(&to, before, after, fraction, at, 1, channels - at, blends)
        to.out += out_step
