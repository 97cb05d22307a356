"""Entry points of the norm, resize, pooling and activation kernels.

They trust their arguments: fastnorm.ops checks them and hands over aligned arrays of this build's
dtype, with parameters in its compute type. Images have the axes (batch, channel, row, pixel).
"""

include "_native/prelude.pxi"
include "_native/activation.pxi"
include "_native/moments.pxi"
include "_native/norm_runs.pxi"
include "_native/norm_runs_backward.pxi"
include "_native/norm_short_rows.pxi"
include "_native/norm_columns.pxi"
include "_native/norm_columns_backward.pxi"
include "_native/resize.pxi"
include "_native/window.pxi"
include "_native/pooling.pxi"
include "_native/scatter.pxi"
include "_native/pointwise.pxi"

from numpy import ndarray

from fastnorm._native.system._pool import empty

cdef extern from "numpy/ndarrayobject.h":
    enum:
        NPY_FLOAT, NPY_DOUBLE
    int PyArray_NDIM(PyArrayObject*)
    int PyArray_TYPE(PyArrayObject*)
    bint PyArray_ISCARRAY_RO(PyArrayObject*)

# As in fastnorm.jobs.norm_layout.
cdef enum:
    RUNS, COLUMNS


cdef Norm norm_of(x, out, weight, double eps, bint centred, mean, var, bint given) noexcept:
    cdef Norm norm
    memset(&norm, 0, sizeof(norm))
    norm.x, norm.out, norm.weight = <elem*>data_of(x), <elem*>data_of(out), <real*>data_of(weight)
    norm.eps, norm.centred = eps, centred
    norm.mean, norm.var, norm.given = <real*>data_of(mean), <real*>data_of(var), given
    return norm


cdef Runs runs_of(tuple grouping, Norm norm):
    cdef Runs job
    job.norm = norm
    (_, job.groups, job.pieces, job.length, job.group_step, job.piece_step, job.along_row, job.period,
     job.piece_channels) = grouping
    return job


cdef Columns columns_of(tuple grouping, Norm norm):
    cdef Columns job
    job.norm = norm
    _, job.outer, job.rows, job.columns, job.span, job.down_rows, job.repeat = grouping
    plan_strips(&job)
    return job


cdef inline void normalize_runs(Runs* job) except *:
    share_out_runs(job, forward_short_rows if has_short_rows(job) else forward_groups, job.groups, 0)


cdef inline bint is_plain(array) noexcept:
    return type(array) is ndarray and PyArray_ISCARRAY_RO(<PyArrayObject*>array)


cdef inline bint is_plain_weights(array, idx length) noexcept:
    cdef PyArrayObject* raw = <PyArrayObject*>array
    return array is None or (is_plain(array) and PyArray_TYPE(raw) == (NPY_DOUBLE if IS_DOUBLE else NPY_FLOAT)
                             and PyArray_NDIM(raw) == 1 and PyArray_DIMS(raw)[0] == length)


def normalize_plain_rows(x, weight, bias, axis, eps, bint centred):
    """The commonest call of layer and RMS norm, checked here because Python would take longer than a row.

    `x` is an array of this build's dtype. Returns None if anything else is out of the ordinary.
    """
    cdef PyArrayObject* raw = <PyArrayObject*>x
    cdef idx size = x.size, length = PyArray_DIMS(raw)[PyArray_NDIM(raw) - 1] if PyArray_NDIM(raw) else 0
    if not (size and length and is_plain(x) and is_plain_weights(weight, length)
            and is_plain_weights(bias, length) and type(axis) is int and axis == -1
            and type(eps) is float and 0 < <double>eps < INFINITY):
        return None
    out = empty(x.shape, x.dtype)
    cdef Runs job
    job.norm = norm_of(x, out, weight, eps, centred, None, None, False)
    job.norm.bias = <real*>data_of(bias)
    job.groups, job.length, job.group_step = size // length, length, length
    job.pieces, job.piece_step, job.along_row, job.period, job.piece_channels = 1, 0, True, 1, 1
    normalize_runs(&job)
    return out


def normalize(tuple grouping, x, out, weight, bias, double eps, bint centred=True, tuple activation=None,
              mean=None, var=None, bint given=False, bint divides=False, residual=None, total=None):
    """Only rows take a residual, and only norms with a weight for each channel an activation."""
    cdef Norm norm = norm_of(x, out, weight, eps, centred, mean, var, given)
    cdef Runs runs
    cdef Columns columns
    norm.bias, norm.divides = <real*>data_of(bias), divides
    norm.residual, norm.total = <elem*>data_of(residual), <elem*>data_of(total)
    if activation is not None:
        norm.activation = activation_of(activation)
    if <int>grouping[0] == RUNS:
        runs = runs_of(grouping, norm)
        normalize_runs(&runs)
    else:
        columns = columns_of(grouping, norm)
        share_out_strips(&columns, forward_strips, columns.outer * columns.strips)


def normalize_backward(tuple grouping, grad, x, dx, slab_sums, weight, double eps, bint centred=True,
                       mean=None, var=None, bint frozen=False):
    """The weights' gradients end up in slab_sums[0]."""
    cdef Norm norm = norm_of(x, dx, weight, eps, centred, mean, var, mean is not None)
    cdef Runs runs
    cdef Columns columns
    norm.grad, norm.frozen, norm.slab_sums = <elem*>data_of(grad), frozen, <real*>data_of(slab_sums)
    if <int>grouping[0] == RUNS:
        runs = runs_of(grouping, norm)
        differentiate_runs(&runs, len(slab_sums))
    else:
        columns = columns_of(grouping, norm)
        differentiate_columns(&columns, len(slab_sums))
    if len(slab_sums) > 1:
        merge_slabs(norm.slab_sums, len(slab_sums), slab_sums.size // len(slab_sums))


def resize(x, out, bint planar, rows, columns):
    """`rows` and `columns` are the tables (before, after, fraction or None)."""
    resize_image(image_of(x, planar), image_of(out, planar), sources_of(rows), sources_of(columns))


def resize_backward(grad, dx, bint planar, rows, columns):
    cdef Unresizing job = Unresizing(image_of(grad, planar), image_of(dx, planar), sources_of(rows),
                                     sources_of(columns))
    with nogil:
        run(unresize_worker, &job, channel_tasks(&job.dx), 1, team_for(8.0 * size_of(&job.grad)))


cdef Pooling pooling_of(x, out, bint planar, tuple windows, row_counts, column_counts):
    cdef Pooling job
    job.x, job.out = image_of(x, planar), image_of(out, planar)
    job.down, job.across = window_of(windows[0]), window_of(windows[1])
    job.averages = row_counts is not None
    job.row_counts, job.column_counts = <real*>data_of(row_counts), <real*>data_of(column_counts)
    return job


def pool(x, out, bint planar, tuple windows, row_counts=None, column_counts=None):
    """Averages if given the counts, and otherwise takes maxima."""
    pool_image(pooling_of(x, out, planar, windows, row_counts, column_counts))


def pool_backward(grad, x, dx, bint planar, tuple windows, row_counts=None, column_counts=None):
    cdef Unpooling job = Unpooling(pooling_of(x, grad, planar, windows, row_counts, column_counts),
                                   image_of(dx, planar))
    with nogil:
        run(unpool_worker, &job, channel_tasks(&job.dx), 1, team_for(8.0 * size_of(&job.dx)))


def add_and_activate(x, other, out, tuple activation):
    """out = activation(x + other); `other` may be None."""
    map_elements(activation_worker, x, other, out, activation)


def activation_backward(grad, x, dx, tuple activation):
    map_elements(activation_gradient_worker, x, grad, dx, activation)


def softmax(x, out, idx length):
    cdef Softmax job = Softmax(<elem*>data_of(x), <elem*>data_of(out), length)
    cdef idx size = x.size
    with nogil:
        run(softmax_worker, &job, size // length, GRAIN // length, team_for(3.0 * size))
