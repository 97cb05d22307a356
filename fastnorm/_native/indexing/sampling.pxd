# Grid sampling: images are read at positions that the data gives.
# Pixels are dense rows of channels, in the images and in the results.

from libc.math cimport fabs, floor, fmod, rint
from libc.stdlib cimport llabs

from fastnorm._native.common.counting cimport clamp
from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, lane, real, vabs, vec, vgather, vget_spaced, vless, vload_some, vput, vput_spaced,
    vrelu, vsplat, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work
from fastnorm.executor.signatures.indexing cimport GridSampleCall, read_grid_sample_call

cdef extern from * nogil:
    """
    FN_INLINE vec truncated(vec v) { return __builtin_convertvector(__builtin_convertvector(v, ivec), vec); }
    FN_INLINE void store_indices(lane *to, vec v) {
        ivec indices = __builtin_convertvector(v, ivec);
        memcpy(to, &indices, sizeof indices);
    }
    """
    vec truncated(vec)
    void store_indices(lane* to, vec)

# A mode's value is the number of pixels that it reads along an axis.
cdef enum Mode:
    NEAREST = 1
    LINEAR = 2
    CUBIC = 4

cdef enum Padding:
    ZEROS, BORDER, REFLECTION

cdef enum:
    MOST_RANK = 4
    MOST_TAPS = 256
    FEW_CHANNELS = 4

# A coordinate c lies at (c + shift) * scale - margin, in pixels.
cdef struct GridAxis:
    idx length, step
    real shift, scale, margin

cdef struct GridSampleJob:
    Scratch space
    GridSampleCall call
    GridAxis axes[MOST_RANK]
    Mode mode
    Padding padding
    bint aligned

cdef struct GridTap:
    idx offset
    real weight

# A tap for each lane. An offset is always inside, and `misses` is positive where the tap is a zero.
cdef struct GridTaps:
    vec offsets, weights, misses


cdef inline real near_image(const GridSampleJob* job, real position, idx length) noexcept nogil:
    """Returns a position with the same sample that fits an integer. NaN lies before the image."""
    if job.padding == REFLECTION and fabs(position) <= 1e38:
        return fmod(position, max(2 * (length - job.aligned), 1))
    return length + 2 if position > 0 else -3


cdef inline idx padded(const GridSampleJob* job, idx at, idx length) noexcept nogil:
    """Returns the pixel that stands for one outside, or -1 for a zero."""
    if job.padding != REFLECTION:
        return clamp(at, 0, length - 1) if job.padding == BORDER else -1
    cdef idx period = max(2 * (length - job.aligned), 1)
    at = (at % period + period) % period
    return at if at < length else period - at - (not job.aligned)


cdef inline bint find_taps(GridTap* taps, const GridSampleJob* job, const GridAxis* axis, real coordinate,
                           Mode mode) noexcept nogil:
    """Returns whether no tap is a zero of the padding. Such a tap gets the offset -1."""
    cdef real position = (coordinate + axis.shift) * axis.scale - axis.margin, one = 1
    if not -3 <= position <= axis.length + 2:
        position = near_image(job, position, axis.length)
    cdef idx at, number, first = <idx>(rint(position) if mode == NEAREST else floor(position))
    cdef real fraction = position - first, rest = one - fraction
    cdef bint is_whole = True
    if mode == CUBIC:
        taps[0].weight = <real>-0.75 * fraction * rest * rest
        taps[3].weight = <real>-0.75 * rest * fraction * fraction
        taps[1].weight = (<real>1.25 * fraction - <real>2.25) * fraction * fraction + one
        taps[2].weight = (<real>1.25 * rest - <real>2.25) * rest * rest + one
    else:
        taps[0].weight, taps[1].weight = rest if mode == LINEAR else one, fraction
    for number in range(<idx>mode):
        at = first + number - (mode == CUBIC)
        if <size_t>at >= <size_t>axis.length:
            at = padded(job, at, axis.length)
            is_whole &= at >= 0
        taps[number].offset = at
    return is_whole


cdef inline void mix(real* out, const real* image, idx channels, const GridTap* taps,
                     idx count) noexcept nogil:
    cdef idx at, number
    cdef vec total
    for at from 0 <= at < channels by LANES:
        total = vzero()
        for number in range(count):
            total += vload_some(image + taps[number].offset + at, channels - at) * vsplat(taps[number].weight)
        vput(<elem*>(out + at), total, channels - at)


cdef inline idx outer_product(GridTap* taps, const GridTap* old, idx count, const GridTap* along, idx step,
                              Mode mode, bint is_whole) noexcept nogil:
    """Pairs each old tap with each along one more axis, and returns their number."""
    cdef idx at, number, made = 0
    for at in range(count):
        for number in range(<idx>mode):
            if is_whole or along[number].offset >= 0:
                taps[made] = GridTap(old[at].offset + along[number].offset * step,
                                     old[at].weight * along[number].weight)
                made += 1
    return made


cdef inline void sample_points(const GridSampleJob* job, idx start, idx stop, int rank,
                               Mode mode) noexcept nogil:
    cdef View x = job.call.images[0], grid = job.call.grid[0]
    cdef idx task, count, image = start // grid.shape[1], point = start % grid.shape[1]
    cdef idx channels = x.shape[rank + 1], step = grid.steps[2]
    cdef GridTap along[MOST_RANK][4]
    cdef GridTap taps[2][MOST_TAPS]
    cdef GridTap origin = GridTap(0, 1)
    cdef const real* coordinates
    cdef const real* pixels
    cdef real* out
    cdef bint is_whole
    cdef int axis
    for task in range(start, stop):
        coordinates = <const real*>grid.data + image * grid.steps[0] + point * grid.steps[1]
        out, pixels = <real*>job.call.out.data + task * channels, <const real*>x.data + image * x.steps[0]
        is_whole = True
        for axis in range(rank):
            is_whole &= find_taps(along[axis], job, &job.axes[axis], coordinates[axis * step], mode)
        if is_whole and rank == 2:  # the compiler then knows every count
            outer_product(taps[0], &origin, 1, along[0], job.axes[0].step, mode, True)
            count = outer_product(taps[1], taps[0], mode, along[1], job.axes[1].step, mode, True)
            mix(out, pixels, channels, taps[1], count)
        else:
            taps[0][0], count = origin, 1
            for axis in range(rank):
                count = outer_product(taps[1 - axis % 2], taps[axis % 2], count, along[axis],
                                      job.axes[axis].step, mode, False)
            mix(out, pixels, channels, taps[rank % 2], count)
        point += 1
        if point == grid.shape[1]:
            image, point = image + 1, 0


cdef inline void find_pairs(GridTaps* taps, const GridSampleJob* job, const GridAxis* axis,
                            vec coordinates) noexcept nogil:
    cdef vec position = (coordinates + vsplat(axis.shift)) * vsplat(axis.scale) - vsplat(axis.margin)
    cdef vec low = vsplat(-3), high = vsplat(axis.length + 2), last = vsplat(axis.length - 1), at, inside
    position = vless(low, position, vless(position, high, position, high), low)
    at = truncated(position)
    at = vless(position, at, at - vsplat(1), at)
    cdef int number
    taps[1].weights = position - at
    taps[0].weights = vsplat(1) - taps[1].weights
    for number in range(2):
        inside = vless(at, last, vrelu(at), last)
        taps[number].offsets = inside * vsplat(axis.step)
        taps[number].misses = vabs(at - inside) if job.padding == ZEROS else vzero()
        at = at + vsplat(1)


cdef inline outlined sample_few_channels(const GridSampleJob* job, idx start, idx stop) noexcept nogil:
    """Linear samples of planes with few channels. The lanes run along the points."""
    cdef View x = job.call.images[0], grid = job.call.grid[0]
    cdef idx image, point, count, channel, channels = x.shape[3]
    cdef const real* coordinates
    cdef GridTaps down[2]
    cdef GridTaps across[2]
    cdef lane offsets[4][LANES]
    cdef vec total, values
    cdef int i
    while start < stop:
        image, point = start // grid.shape[1], start % grid.shape[1]
        count = min(<idx>LANES, stop - start, grid.shape[1] - point)
        coordinates = <const real*>grid.data + image * grid.steps[0] + point * grid.steps[1]
        find_pairs(down, job, &job.axes[0], vget_spaced(<const elem*>coordinates, grid.steps[1], count))
        coordinates += grid.steps[2]
        find_pairs(across, job, &job.axes[1], vget_spaced(<const elem*>coordinates, grid.steps[1], count))
        for i in range(4):
            store_indices(offsets[i], down[i // 2].offsets + across[i % 2].offsets)
        for channel in range(channels):
            total = vzero()
            for i in range(4):
                values = vgather(<const real*>x.data + image * x.steps[0] + channel, offsets[i])
                values = vless(vzero(), down[i // 2].misses + across[i % 2].misses, vzero(), values)
                total += values * (down[i // 2].weights * across[i % 2].weights)
            vput_spaced(<elem*>job.call.out.data + start * channels + channel, channels, total, count)
        start += count


cdef inline bint has_few_channels(const GridSampleJob* job) noexcept nogil:
    """The offsets must also be whole numbers in a float."""
    cdef const GridAxis* axes = &job.axes[0]
    cdef idx span = axes[0].length * (llabs(axes[0].step) + 1) + axes[1].length * (llabs(axes[1].step) + 1)
    return job.call.images.shape[3] <= FEW_CHANNELS and job.padding != REFLECTION and span < 1 << 23


cdef inline outlined sample_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const GridSampleJob* job = <GridSampleJob*>arguments
    cdef int rank = job.call.images.rank - 2
    if rank == 2 and job.mode == LINEAR and has_few_channels(job):
        sample_few_channels(job, start, stop)
    elif rank == 2 and job.mode == LINEAR:
        sample_points(job, start, stop, 2, LINEAR)
    elif rank == 2 and job.mode == CUBIC:
        sample_points(job, start, stop, 2, CUBIC)
    else:
        sample_points(job, start, stop, rank, job.mode)


cdef inline outlined bind_grid_sample(const Call* call, Job* base) noexcept nogil:
    cdef GridSampleJob* job = <GridSampleJob*>base.arguments
    job.call = read_grid_sample_call(call)
    cdef const View* x = job.call.images
    cdef idx length, taps = 1, points = job.call.grid.shape[0] * job.call.grid.shape[1]
    cdef int axis
    job.mode, job.padding = <Mode>job.call.mode, <Padding>job.call.padding
    job.aligned = job.call.align_corners
    for axis in range(x.rank - 2):
        length, taps = x.shape[axis + 1], taps * <idx>job.mode
        job.axes[axis] = GridAxis(length, x.steps[axis + 1], 1, 0.5 * (length - job.aligned),
                                  0.5 * (1 - job.aligned))
        if job.call.in_pixels:
            job.axes[axis].shift, job.axes[axis].scale, job.axes[axis].margin = 0, 1, 0
    cdef idx cost = taps * (16 + x.shape[x.rank - 1]) // 2
    set_work(base, call, <double>points * cost)
    add_phase(base, sample_worker, points, max(GRAIN // cost, 1))
