# An LSTM or a GRU over whole sequences, in float32.
#
# A block is one vector of hidden units. Its gates' weights lie together, so that a time step goes from the
# product to the new state while its sums are at hand.

from fastnorm._native.common.counting cimport ceil_div, clamp
from fastnorm._native.common.product cimport add_term
from fastnorm._native.elementwise.functions cimport hyperbolic_tangent, logistic
from fastnorm._native.simd.vector cimport (
    LANES, REGISTERS, elem, idx, prefetch_far, real, vec, vfma, vload, vload_some, vput, vzero)
from fastnorm._native.runtime._team cimport run
from fastnorm._native.runtime.job cimport (
    WORK_PER_THREAD, Call, Job, Scratch, View, add_phase, outlined, set_work)
from fastnorm.executor.signatures.recurrent cimport RecurrentCall, read_recurrent_call

cdef enum:
    GRU_GATES = 3
    LSTM_GATES = 4
    # The rows of the batch whose sums all fit in the registers.
    MOST_ROWS = 2 + REGISTERS // 32 * 4

cdef struct Cells:
    Scratch space
    RecurrentCall call
    idx iterations, directions, rows, size, blocks
    idx row_parts, block_parts
    int gates

# One iteration of one direction.
cdef struct Iteration:
    const Cells* job
    idx direction, number


cdef inline real* row_of(const View* view, idx direction, idx row) noexcept nogil:
    return <real*>view.data + direction * view.steps[view.rank - 3] + row * view.steps[view.rank - 2]


cdef inline void sum_with(int rows, int gates, vec* to, const real** states, const real* weights,
                          idx size) noexcept nogil:
    cdef vec sums[MOST_ROWS * LSTM_GATES]
    cdef int i, j
    cdef idx k
    for i in range(rows):
        for j in range(gates):
            sums[i * gates + j] = vload(weights + j * LANES)
    for k in range(size):
        weights += gates * LANES
        add_term(rows, gates, sums, states, k, weights)
    for i in range(rows * gates):
        to[i] = sums[i]


cdef inline void sum_gates(int gates, idx rows, vec* to, const real** states, const real* weights,
                           idx size) noexcept nogil:
    """An odd number of rows, but for 1, is rounded up."""
    if rows == 1:
        sum_with(1, gates, to, states, weights, size)
    elif rows == 2 or MOST_ROWS == 2:
        sum_with(2, gates, to, states, weights, size)
    elif rows <= 4:
        sum_with(min(4, MOST_ROWS), gates, to, states, weights, size)
    else:
        sum_with(MOST_ROWS, gates, to, states, weights, size)


cdef inline vec next_of_lstm(const vec* sums, const real* projected, idx size, idx lanes,
                             real* cell) noexcept nogil:
    cdef vec into = logistic(sums[0] + vload_some(projected, lanes))
    cdef vec out = logistic(sums[1] + vload_some(projected + size, lanes))
    cdef vec forget = logistic(sums[2] + vload_some(projected + 2 * size, lanes))
    cdef vec new = hyperbolic_tangent(sums[3] + vload_some(projected + 3 * size, lanes))
    new = vfma(forget, vload_some(cell, lanes), into * new)
    vput(<elem*>cell, new, lanes)
    return out * hyperbolic_tangent(new)


cdef inline vec next_of_gru(const vec* sums, const real* projected, idx size, idx lanes,
                            const real* state) noexcept nogil:
    cdef vec update = logistic(sums[0] + vload_some(projected, lanes))
    cdef vec reset = logistic(sums[1] + vload_some(projected + size, lanes))
    cdef vec new = hyperbolic_tangent(vfma(reset, sums[2], vload_some(projected + 2 * size, lanes)))
    return vfma(update, vload_some(state, lanes) - new, new)


cdef inline outlined update_block(const Iteration* iteration, idx block, idx top, idx rows) noexcept nogil:
    """A row's state is its output of the iteration before, or else the initial one."""
    cdef const Cells* job = iteration.job
    cdef const RecurrentCall* call = &job.call
    cdef const View* counts = call.lengths
    cdef idx direction = iteration.direction
    cdef bint backwards = call.reverses or direction
    cdef idx time = job.iterations - 1 - iteration.number if backwards else iteration.number
    cdef idx before = time + 1 if backwards else time - 1, step = call.outputs.steps[0]
    cdef idx size = job.size, unit = block * LANES, lanes = size - unit, i, row, gate
    cdef const real* weights = (<const real*>call.packed_weights.data
                                + (direction * job.blocks + block) * (size + 1) * job.gates * LANES)
    cdef const real* states[MOST_ROWS]
    cdef const real* projected[MOST_ROWS]
    cdef idx lengths[MOST_ROWS]
    cdef vec sums[MOST_ROWS * LSTM_GATES]
    cdef vec new
    for i in range(rows + rows % 2):
        row = top + min(i, rows - 1)
        lengths[i] = (<const long long*>counts.data)[row * counts.steps[0]] if counts.data else job.iterations
        states[i] = (row_of(call.outputs, direction, row) + before * step if 0 <= before < lengths[i]
                     else row_of(call.initial_hidden, direction, row))
        # These lie far apart, and arrive while the product runs.
        projected[i] = (row_of(call.projected_inputs, direction, row) + time * call.projected_inputs.steps[0]
                        + unit)
        for gate in range(job.gates):
            prefetch_far(projected[i] + gate * size)
        prefetch_far(row_of(call.outputs, direction, row) + time * step + unit)
    if job.gates == LSTM_GATES:
        sum_gates(LSTM_GATES, rows, sums, states, weights, size)
    else:
        sum_gates(GRU_GATES, rows, sums, states, weights, size)
    for i in range(rows):
        row, new = top + i, vzero()
        if time < lengths[i] and job.gates == LSTM_GATES:
            new = next_of_lstm(sums + i * LSTM_GATES, projected[i], size, lanes,
                               row_of(call.cells, direction, row) + unit)
        elif time < lengths[i]:
            new = next_of_gru(sums + i * GRU_GATES, projected[i], size, lanes, states[i] + unit)
        vput(<elem*>(row_of(call.outputs, direction, row) + time * step + unit), new, lanes)
        if lengths[i] == 0:
            new = vload_some(states[i] + unit, lanes)
        if time == (0 if backwards else max(lengths[i] - 1, 0)):
            vput(<elem*>(row_of(call.final_hidden, direction, row) + unit), new, lanes)


cdef inline outlined update_parts(void* context, idx start, idx stop, int _thread) noexcept nogil:
    """Odd iterations take the blocks backwards, and so begin with the weights that the cache kept."""
    cdef const Iteration* iteration = <Iteration*>context
    cdef const Cells* job = iteration.job
    cdef idx part, first, last, top, bottom, block, row
    for part in range(start, stop):
        first, last = part // job.row_parts, part % job.row_parts
        top, bottom = job.rows * last // job.row_parts, job.rows * (last + 1) // job.row_parts
        first, last = job.blocks * first // job.block_parts, job.blocks * (first + 1) // job.block_parts
        for block in range(first, last):
            for row from top <= row < bottom by MOST_ROWS:
                update_block(iteration, first + last - 1 - block if iteration.number % 2 else block, row,
                             min(MOST_ROWS, bottom - row))


cdef inline outlined iterate_apart(void* context, idx start, idx stop, int thread) noexcept nogil:
    """A task takes some rows of one direction through all iterations."""
    cdef Iteration iteration = Iteration(<Cells*>context, 0, 0)
    cdef idx task, number
    for task in range(start, stop):
        for number in range(iteration.job.iterations):
            iteration.direction, iteration.number = task // iteration.job.row_parts, number
            update_parts(&iteration, task % iteration.job.row_parts, task % iteration.job.row_parts + 1,
                         thread)


cdef inline outlined iterate_together(void* context, idx _start, idx _stop, int _thread) noexcept nogil:
    """The team shares out each iteration."""
    cdef Iteration iteration = Iteration(<Cells*>context, 0, 0)
    cdef idx direction, number
    for direction in range(iteration.job.directions):
        for number in range(iteration.job.iterations):
            iteration.direction, iteration.number = direction, number
            run(update_parts, &iteration, iteration.job.row_parts * iteration.job.block_parts, 1,
                iteration.job.space.team)


cdef inline outlined bind_cells(const Call* call, Job* base) noexcept nogil:
    cdef Cells* job = <Cells*>base.arguments
    job.call = read_recurrent_call(call)
    cdef const idx* shape = &job.call.outputs.shape[0]
    job.iterations, job.directions, job.rows, job.size = shape[0], shape[1], shape[2], shape[3]
    job.gates = LSTM_GATES if job.call.cells.data else GRU_GATES
    job.blocks, base.flushes = ceil_div(job.size, LANES), True
    # Fetching the weights takes as long as using them on 8 rows.
    cdef double weights = <double>job.gates * job.size * job.size
    cdef double each = weights * (8 + job.rows) / 16 + 4.0 * job.gates * job.size * job.rows
    cdef idx team = set_work(base, call, each * job.iterations * job.directions)
    cdef idx sharing = <idx>min(<double>team, each / <double>WORK_PER_THREAD)
    cdef idx groups = ceil_div(job.rows, MOST_ROWS)
    if sharing > job.directions * groups or (sharing > 1 and weights * sizeof(real) > call.l2_bytes):
        job.block_parts = min(sharing, job.blocks)
        job.row_parts = clamp(sharing // job.block_parts, 1, groups)
        base.inner_tasks = job.row_parts * job.block_parts
        add_phase(base, iterate_together, 1, 1)
    else:
        job.block_parts, job.row_parts = 1, min(ceil_div(team, job.directions), job.rows)
        add_phase(base, iterate_apart, job.directions * job.row_parts, 1)
