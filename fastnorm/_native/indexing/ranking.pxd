# The largest elements of rows, and the suppression of boxes that overlap better ones. Both are of float32.
#
# A key holds an element's rank among all floats above its index, so that comparing keys breaks ties too.

from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

from fastnorm._native.simd.vector cimport (
    LANES, idx, real, vat_least, vec, vkeep, vlargest, vless, vload, vload_some, vsplat, vzero)
from fastnorm._native.runtime.job cimport (
    GRAIN, Call, Job, Scratch, View, add_phase, elements_of, outlined, scratch_of, set_work)
from fastnorm.executor.signatures.indexing cimport (
    SuppressionCall, TopKCall, read_suppression_call, read_top_k_call)

cdef struct TopKJob:
    Scratch space
    TopKCall call

cdef struct SuppressionJob:
    Scratch space
    SuppressionCall call


cdef inline uint64_t key_of(float value, idx index, bint largest) noexcept nogil:
    """The best has the largest key. NaN counts as the largest number."""
    cdef uint32_t bits
    value = value + <float>0  # both zeros become one
    memcpy(&bits, &value, 4)
    bits = <uint32_t>-1 if value != value else bits ^ (<uint32_t>(<int32_t>bits >> 31) | <uint32_t>1 << 31)
    return <uint64_t><uint32_t>(bits if largest else ~bits) << 32 | <uint32_t>~index


cdef inline idx index_of(uint64_t key) noexcept nogil:
    return <uint32_t>~key


cdef inline void sift_down(uint64_t* heap, idx count, idx at, uint64_t key) noexcept nogil:
    """Put a key at an index or below it, in a heap that has its smallest first."""
    cdef idx child = 2 * at + 1
    while child < count:
        child += heap[min(child + 1, count - 1)] < heap[child]
        if key <= heap[child]:
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = key


cdef inline void make_heap(uint64_t* heap, idx count) noexcept nogil:
    cdef idx at
    for at in range(count // 2 - 1, -1, -1):
        sift_down(heap, count, at, heap[at])


cdef inline uint64_t pop(uint64_t* heap, idx count) noexcept nogil:
    cdef uint64_t smallest = heap[0]
    sift_down(heap, count - 1, 0, heap[count - 1])
    return smallest


cdef inline void keep_best(const real* x, idx length, uint64_t* heap, idx count, bint largest) noexcept nogil:
    cdef vec sign = vsplat(1 if largest else -1)
    cdef idx first, at
    cdef uint64_t key
    for at in range(count):
        heap[at] = key_of(x[at], at, largest)
    make_heap(heap, count)
    for first from count <= first < length by LANES:
        if vlargest(vless(vload_some(x + first, length - first) * sign, vsplat(x[index_of(heap[0])]) * sign,
                          vzero(), vsplat(1))):
            for at in range(first, min(first + LANES, length)):
                key = key_of(x[at], at, largest)
                if key > heap[0]:
                    sift_down(heap, count, 0, key)


cdef inline outlined top_k_worker(void* arguments, idx start, idx stop, int thread) noexcept nogil:
    cdef const TopKJob* job = <TopKJob*>arguments
    cdef uint64_t* heap = <uint64_t*>scratch_of(&job.space, thread)
    cdef idx row, rank, index, count = job.call.values.shape[1]
    cdef const real* x
    for row in range(start, stop):
        x = <const real*>job.call.x.data + row * job.call.x.steps[0]
        keep_best(x, job.call.x.shape[1], heap, count, job.call.largest)
        for rank in range(count - 1, -1, -1):
            index = index_of(pop(heap, rank + 1))
            (<real*>job.call.values.data)[row * count + rank] = x[index]
            (<int64_t*>job.call.indices.data)[row * count + rank] = index


cdef inline outlined bind_top_k(const Call* call, Job* base) noexcept nogil:
    cdef TopKJob* job = <TopKJob*>base.arguments
    job.call = read_top_k_call(call)
    cdef idx rows = job.call.values.shape[0], count = job.call.values.shape[1]
    cdef idx cost = job.call.x.shape[1] + 256 * count
    base.thread_bytes = count * sizeof(uint64_t)
    base.team = <int>min(set_work(base, call, <double>rows * cost), rows)
    add_phase(base, top_k_worker, rows, max(GRAIN // cost, 1))


cdef inline vec intersection_length(const real* lows, const real* highs, real low, real high) noexcept nogil:
    cdef vec ends = vload(highs)
    cdef vec end = vless(ends, vsplat(high), ends, vsplat(high))
    return vat_least(vzero(), end - vat_least(vsplat(low), vload(lows)))


cdef inline bint is_suppressed(const real* box, const real* kept, idx count, idx pitch,
                               real threshold) noexcept nogil:
    """A box is its two low ends, its two high ends and its area. `kept` has a row for each of those."""
    cdef vec intersection, iou
    cdef idx at
    for at from 0 <= at < count by LANES:
        intersection = (intersection_length(kept + at, kept + 2 * pitch + at, box[0], box[2])
                        * intersection_length(kept + pitch + at, kept + 3 * pitch + at, box[1], box[3]))
        iou = intersection / (vsplat(box[4]) + vload(kept + 4 * pitch + at) - intersection)
        if vlargest(vkeep(vless(vsplat(threshold), iou, vsplat(1), vzero()), count - at)):
            return True
    return False


cdef inline void read_box(real* box, const real* given, idx step, bint is_centred) noexcept nogil:
    cdef real a, b
    cdef int axis
    for axis in range(2):
        a, b = given[axis * step], given[(axis + 2) * step]
        box[axis] = a - b / 2 if is_centred else min(a, b)
        box[axis + 2] = a + b / 2 if is_centred else max(a, b)
    box[4] = (box[2] - box[0]) * (box[3] - box[1])


cdef inline idx list_candidates(uint64_t* keys, const real* scores, idx step, idx length,
                                const real* lowest) noexcept nogil:
    """Writes keys that put the best first in a heap, and returns their number."""
    cdef idx first, at, count = 0
    for first from 0 <= first < length by LANES:
        if lowest and step == 1 and not vlargest(
                vless(vsplat(lowest[0]), vload_some(scores + first, length - first), vsplat(1), vzero())):
            continue
        for at in range(first, min(first + LANES, length)):
            if not lowest or scores[at * step] > lowest[0]:
                keys[count], count = ~key_of(scores[at * step], at, True), count + 1
    return count


cdef inline outlined suppress_worker(void* arguments, idx start, idx stop, int thread) noexcept nogil:
    cdef const SuppressionJob* job = <SuppressionJob*>arguments
    cdef const View* boxes = job.call.boxes
    cdef const View* scores = job.call.scores
    cdef idx task, image, at, waiting, count, length = scores.shape[2], most = job.call.selected.shape[2]
    cdef uint64_t* heap = <uint64_t*>scratch_of(&job.space, thread)
    cdef real* kept = <real*>(heap + length)
    cdef const real* score
    cdef real box[5]
    cdef real overlap = (<real*>job.call.iou_threshold.data)[0]
    cdef int side
    for task in range(start, stop):
        image, count = task // scores.shape[1], 0
        score = <const real*>scores.data + image * scores.steps[0] + task % scores.shape[1] * scores.steps[1]
        waiting = list_candidates(heap, score, scores.steps[2], length,
                                  <const real*>job.call.score_threshold.data)
        make_heap(heap, waiting)
        while waiting and count < most:
            at, waiting = index_of(~pop(heap, waiting)), waiting - 1
            read_box(box, <const real*>boxes.data + image * boxes.steps[0] + at * boxes.steps[1],
                     boxes.steps[2], job.call.centred)
            if not is_suppressed(box, kept, count, most + LANES, overlap):
                for side in range(5):
                    kept[side * (most + LANES) + count] = box[side]
                (<int32_t*>job.call.selected.data)[task * most + count], count = <int32_t>at, count + 1
        (<int64_t*>job.call.counts.data)[task] = count


cdef inline outlined bind_suppress(const Call* call, Job* base) noexcept nogil:
    cdef SuppressionJob* job = <SuppressionJob*>base.arguments
    job.call = read_suppression_call(call)
    cdef idx tasks = elements_of(job.call.counts), most = job.call.selected.shape[2]
    cdef idx length = job.call.scores.shape[2]
    base.thread_bytes = length * sizeof(uint64_t) + 5 * (most + LANES) * sizeof(real)
    base.team = <int>min(set_work(base, call, 16.0 * tasks * length), tasks)
    add_phase(base, suppress_worker, tasks, max(GRAIN // (16 * length), 1))
