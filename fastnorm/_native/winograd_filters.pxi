# The filter transform, in float64. Its result is [chunk][position][panel][channel][output channel].

cdef struct FilterJob:
    const real* weight  # [output channel][channel][3][3]
    real* filters
    idx outputs, channels, points, panel
    double matrix[MOST_POINTS * 3]
    Scratch space


cdef inline wide weigh(const double* row, const wide* taps, idx step) noexcept nogil:
    return taps[0] * row[0] + taps[step] * row[1] + taps[2 * step] * row[2]


cdef void filter_worker(void* context, idx start, idx stop, int thread) noexcept nogil:
    cdef const FilterJob* job = <FilterJob*>context
    cdef real* packed = <real*>scratch_of(&job.space, thread)
    cdef idx padded = round_up(job.outputs, LANES), points = job.points, channels = job.channels
    cdef idx index, output, chunk, panel, width, plane, channel, i, j, lanes
    cdef wide taps[9]
    cdef wide rows[3]
    cdef real* to
    for index in range(start, stop):
        panel, chunk = index * job.panel, index * job.panel // CHUNK * CHUNK
        width, plane = min(job.panel, padded - panel), min(CHUNK, padded - chunk) * channels
        for lanes from 0 <= lanes < width by LANES:
            output = panel + lanes
            pack_rows(packed + lanes, width, job.weight + output * channels * 9, channels * 9,
                      job.outputs - output, channels * 9)
        to = job.filters + (chunk * points * points + panel - chunk) * channels
        for channel in range(channels):
            for lanes from 0 <= lanes < width by LANES:
                for i in range(9):
                    taps[i] = vwiden(vload(packed + (channel * 9 + i) * width + lanes))
                for i in range(points):
                    for j in range(3):
                        rows[j] = weigh(job.matrix + 3 * i, taps + j, 3)
                    for j in range(points):
                        vstore(to + (i * points + j) * plane + channel * width + lanes,
                               vnarrow(weigh(job.matrix + 3 * j, rows, 1)))


cdef object transformed_filters(const real* weight, idx outputs, idx channels, int tile, idx panel):
    cdef FilterJob job
    cdef idx size = round_up(outputs, LANES) * channels * (tile + 2) * (tile + 2)
    cdef int team = team_for(4.0 * size)
    filters = scratch(size * sizeof(real))
    job.weight, job.filters = weight, <real*>aligned_data(filters)
    job.outputs, job.channels, job.points, job.panel = outputs, channels, tile + 2, panel
    filter_matrix(tile, job.matrix)
    _memory = reserve(&job.space, channels * 9 * panel * sizeof(real), team)
    with nogil:
        run(filter_worker, &job, ceil_div(outputs, panel), 1, team)
    return filters
