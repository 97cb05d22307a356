# The mean or the largest of bilinear samples in each bin of boxes. Pixels are dense rows of channels.

from libc.math cimport INFINITY, ceil, floor
from libc.stdint cimport int64_t, uint64_t

from fastnorm._native.simd.vector cimport (
    LANES, elem, idx, real, vec, vload_some, vmax, vput, vsplat, vzero)
from fastnorm._native.runtime.job cimport GRAIN, Call, Job, Scratch, View, add_phase, outlined, set_work

cdef struct Regions:
    Scratch space
    const Call* call

# The two neighbours of a place along an axis: their offsets, and the weight of the second.
cdef struct Pair:
    idx low, high
    real share

# The samples of one bin along an axis.
cdef struct Samples:
    real start, size, total, first
    idx count


cdef inline vec weighted(const real* pixel, real weight, idx count) noexcept nogil:
    return vload_some(pixel, count) * vsplat(weight)


cdef inline Samples samples_of(real low, real high, idx number, idx bins, idx length,
                               const Call* call) noexcept nogil:
    """Of a bin far larger than the image, only the samples near that are taken. The others are zeros."""
    cdef real scale = call.reals[0], shift = 0.5 * call.numbers[1]
    low, high = low * scale - shift, high * scale - shift
    cdef real size = (high - low if call.numbers[1] else max(high - low, <real>1)) / bins
    cdef Samples found = Samples(low + number * size, size, call.numbers[0] or ceil(size), 0, 0)
    if not call.numbers[0] and found.total > 2 * length + 8:
        found.first = max(floor((-1 - found.start) / size * found.total) - 1, 0)
    if 0 <= found.first < found.total:
        found.count = call.numbers[0] or <idx>min(found.total - found.first, <real>(2 * length + 8))
    return found


cdef inline bint find_pair(Pair* pair, const Samples* samples, idx number, const View* x,
                           int axis) noexcept nogil:
    """Returns False for a sample that is more than a pixel outside."""
    cdef real place = samples.start + (samples.first + number + <real>0.5) * samples.size / samples.total
    cdef idx last = x.shape[axis] - 1
    if not -1 <= place <= last + 1:
        return False
    cdef idx low = min(<idx>place if place > 0 else 0, last)
    pair[0] = Pair(low * x.steps[axis], min(low + 1, last) * x.steps[axis],
                   place - low if 0 < place < last else 0)
    return True


cdef inline void take_sample(real* out, const real* image, idx channels, Pair y, Pair x, real weight,
                             bint largest) noexcept nogil:
    """The standard's largest is that of the four weighted pixels, and not of their sum."""
    cdef real down = y.share * weight, up = (1 - y.share) * weight
    cdef vec a, b, c, d, old, new
    cdef idx at, left
    for at from 0 <= at < channels by LANES:
        left = channels - at
        a = weighted(image + y.low + x.low + at, up * (1 - x.share), left)
        b = weighted(image + y.low + x.high + at, up * x.share, left)
        c = weighted(image + y.high + x.low + at, down * (1 - x.share), left)
        d = weighted(image + y.high + x.high + at, down * x.share, left)
        old = vload_some(out + at, left)
        new = vmax(old, vmax(vmax(a, b), vmax(c, d))) if largest else old + ((a + b) + (c + d))
        vput(<elem*>(out + at), new, left)


cdef inline void fill_bin(real* out, const real* image, const View* x, Samples rows, Samples columns,
                          bint largest) noexcept nogil:
    cdef idx at, row, column, taken = 0, channels = x.shape[3]
    cdef real weight = 1 if largest else 1 / (rows.total * columns.total)
    cdef Pair down, across
    for at from 0 <= at < channels by LANES:
        vput(<elem*>(out + at), vsplat(-INFINITY if largest else 0), channels - at)
    for row in range(rows.count):
        if find_pair(&down, &rows, row, x, 1):
            for column in range(columns.count):
                if find_pair(&across, &columns, column, x, 2):
                    take_sample(out, image, channels, down, across, weight, largest)
                    taken += 1
    if largest and (not taken or taken < rows.total * columns.total):
        for at from 0 <= at < channels by LANES:
            vput(<elem*>(out + at), vmax(vzero(), vload_some(out + at, channels - at)), channels - at)


cdef inline outlined regions_worker(void* arguments, idx start, idx stop, int _thread) noexcept nogil:
    cdef const Regions* job = <Regions*>arguments
    cdef const Call* call = job.call
    cdef const View* x = call.views + 1
    cdef idx task, column, height = call.views[0].shape[1], width = call.views[0].shape[2]
    cdef const real* box
    cdef int64_t image
    cdef Samples rows
    for task in range(start, stop):
        box = <const real*>call.views[2].data + task // height * 4
        image = (<int64_t*>call.views[3].data)[task // height]
        if <uint64_t>image >= <uint64_t>x.shape[0]:  # none counts from the end
            job.space.bad_index[0] = image
            return
        rows = samples_of(box[1], box[3], task % height, height, x.shape[1], call)
        for column in range(width):
            fill_bin(<real*>call.views[0].data + (task * width + column) * x.shape[3],
                     <const real*>x.data + image * x.steps[0], x, rows,
                     samples_of(box[0], box[2], column, width, x.shape[2], call), call.numbers[2])


cdef inline outlined bind_regions(const Call* call, Job* job) noexcept nogil:
    """Views: the dense result; the images; dense boxes, and the number of the image of each. Numbers: the
    samples along a bin, or 0 for one to a pixel; whether boxes count from pixels' corners; whether the
    largest is taken for the mean. Reals: the scale of the boxes.
    """
    cdef idx rows = call.views.shape[0] * call.views.shape[1]
    cdef idx cost = call.views.shape[2] * (64 + 8 * call.views.shape[3])
    (<Regions*>job.arguments).call = call
    set_work(job, call, <double>rows * cost)
    add_phase(job, regions_worker, rows, max(GRAIN // cost, 1))
