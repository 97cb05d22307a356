# RoiAlign: the mean or the maximum of bilinear samples in each bin of boxes.
# Pixels are dense rows of channels.

from libc.math cimport INFINITY, ceil, floor
from libc.stdint cimport int64_t, uint64_t

from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vec, vload_some, vmax, vput, vsplat, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work
from fastnorm.executor.signatures.indexing cimport RoiAlignCall, read_roi_align_call

cdef struct RoiAlignJob:
    Scratch space
    RoiAlignCall call

# The two neighbours of a position along an axis: their offsets, and the weight of the second.
cdef struct Neighbours:
    idx low, high
    real fraction

# The samples of one bin along an axis.
cdef struct BinSamples:
    real start, size, total, first
    idx count


cdef inline vec weighted(const real* pixel, real weight, idx count) noexcept nogil:
    return vload_some(pixel, count) * vsplat(weight)


cdef inline BinSamples samples_of(real low, real high, idx number, idx bins, idx length,
                                  const RoiAlignCall* call) noexcept nogil:
    """Of a bin far larger than the image, only the samples near that are taken. The others are zeros."""
    cdef real scale = call.spatial_scale, shift = 0.5 * call.half_pixel
    low, high = low * scale - shift, high * scale - shift
    cdef real size = (high - low if call.half_pixel else max(high - low, <real>1)) / bins
    cdef BinSamples found = BinSamples(low + number * size, size, call.sampling_ratio or ceil(size), 0, 0)
    if not call.sampling_ratio and found.total > 2 * length + 8:
        found.first = max(floor((-1 - found.start) / size * found.total) - 1, 0)
    if 0 <= found.first < found.total:
        found.count = call.sampling_ratio or <idx>min(found.total - found.first, <real>(2 * length + 8))
    return found


cdef inline bint find_neighbours(Neighbours* pair, const BinSamples* samples, idx number, const View* x,
                                 int axis) noexcept nogil:
    """Returns False for a sample that is more than a pixel outside."""
    cdef real position = samples.start + (samples.first + number + <real>0.5) * samples.size / samples.total
    cdef idx last = x.shape[axis] - 1
    if not -1 <= position <= last + 1:
        return False
    cdef idx low = min(<idx>position if position > 0 else 0, last)
    pair[0] = Neighbours(low * x.steps[axis], min(low + 1, last) * x.steps[axis],
                         position - low if 0 < position < last else 0)
    return True


cdef inline void take_sample(real* out, const real* image, idx channels, Neighbours y, Neighbours x,
                             real weight, bint takes_max) noexcept nogil:
    """The standard's maximum is that of the four weighted pixels, and not of their sum."""
    cdef real down = y.fraction * weight, up = (1 - y.fraction) * weight
    cdef vec a, b, c, d, old, new
    cdef idx at, left
    for at from 0 <= at < channels by LANES:
        left = channels - at
        a = weighted(image + y.low + x.low + at, up * (1 - x.fraction), left)
        b = weighted(image + y.low + x.high + at, up * x.fraction, left)
        c = weighted(image + y.high + x.low + at, down * (1 - x.fraction), left)
        d = weighted(image + y.high + x.high + at, down * x.fraction, left)
        old = vload_some(out + at, left)
        new = vmax(old, vmax(vmax(a, b), vmax(c, d))) if takes_max else old + ((a + b) + (c + d))
        vput(<elem*>(out + at), new, left)


cdef inline void fill_bin(real* out, const real* image, const View* x, BinSamples rows, BinSamples columns,
                          bint takes_max) noexcept nogil:
    cdef idx at, row, column, taken = 0, channels = x.shape[3]
    cdef real weight = 1 if takes_max else 1 / (rows.total * columns.total)
    cdef Neighbours down, across
    for at from 0 <= at < channels by LANES:
        vput(<elem*>(out + at), vsplat(-INFINITY if takes_max else 0), channels - at)
    for row in range(rows.count):
        if find_neighbours(&down, &rows, row, x, 1):
            for column in range(columns.count):
                if find_neighbours(&across, &columns, column, x, 2):
                    take_sample(out, image, channels, down, across, weight, takes_max)
                    taken += 1
    if takes_max and (not taken or taken < rows.total * columns.total):
        for at from 0 <= at < channels by LANES:
            vput(<elem*>(out + at), vmax(vzero(), vload_some(out + at, channels - at)), channels - at)


cdef inline outlined roi_align_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const RoiAlignJob* job = <RoiAlignJob*>arguments
    cdef const RoiAlignCall* call = &job.call
    cdef const View* x = call.images
    cdef idx task, column, height = call.out.shape[1], width = call.out.shape[2]
    cdef const real* box
    cdef int64_t image
    cdef BinSamples rows
    for task in range(start, stop):
        box = <const real*>call.boxes.data + task // height * 4
        image = (<int64_t*>call.image_indices.data)[task // height]
        if <uint64_t>image >= <uint64_t>x.shape[0]:  # none counts from the end
            job.space.bad_index[0] = image
            return
        rows = samples_of(box[1], box[3], task % height, height, x.shape[1], call)
        for column in range(width):
            fill_bin(<real*>call.out.data + (task * width + column) * x.shape[3],
                     <const real*>x.data + image * x.steps[0], x, rows,
                     samples_of(box[0], box[2], column, width, x.shape[2], call), call.takes_max)


cdef inline outlined bind_roi_align(const Call* call, Job* base) noexcept nogil:
    cdef RoiAlignJob* job = <RoiAlignJob*>base.arguments
    job.call = read_roi_align_call(call)
    cdef const View* out = job.call.out
    cdef idx rows = out.shape[0] * out.shape[1], cost = out.shape[2] * (64 + 8 * out.shape[3])
    set_work(base, call, <double>rows * cost)
    add_phase(base, roi_align_worker, rows, max(GRAIN // cost, 1))
