"""The binders of the norm, resize, pooling and activation kernels, as addresses.

They trust their arguments: fastnorm.launch checks them and hands over aligned arrays of this build's
dtype, with parameters in its compute type. Images have the axes (batch, channel, row, pixel).
"""

cimport numpy as cnp
from libc.math cimport INFINITY

from fastnorm._native.common.activation_passes cimport bind_activation, bind_activation_backward
from fastnorm._native.elementwise.half_arithmetic cimport bind_half_arithmetic
from fastnorm._native.norms.binders cimport OVER_AXES, bind_groups, bind_norm, bind_norm_gradient, blank_norm
from fastnorm._native.norms.moments cimport Norm
from fastnorm._native.pool.binder cimport bind_pool
from fastnorm._native.pool.bytes cimport bind_byte_pool
from fastnorm._native.pool.gradient cimport bind_pool_gradient
from fastnorm._native.pool.max_2x2_gradient cimport bind_max_2x2_gradient
from fastnorm._native.pool.windows cimport bind_divisors
from fastnorm._native.resize.bilinear cimport bind_resize
from fastnorm._native.resize.coordinates cimport bind_sources
from fastnorm._native.resize.signal_gradient cimport bind_signals_backward
from fastnorm._native.simd.vector cimport IS_DOUBLE, IS_HALF, elem, idx, real
from fastnorm._native.runtime._launch cimport run_call, start_call
from fastnorm._native.runtime.job cimport Call, Job
from fastnorm.executor.signatures.norms cimport NormGroups

from fastnorm._native.runtime._pool import empty

cnp.import_array()

norm = <size_t>bind_norm
norm_gradient = <size_t>bind_norm_gradient
resize = <size_t>bind_resize
signal_resize_gradient = <size_t>bind_signals_backward
resize_sources = <size_t>bind_sources
pool = <size_t>bind_pool
byte_max_pool = <size_t>bind_byte_pool
pool_gradient = <size_t>bind_pool_gradient
max_pool_2x2_gradient = <size_t>bind_max_2x2_gradient
pool_divisors = <size_t>bind_divisors
add_and_activate = <size_t>bind_activation
activation_backward = <size_t>bind_activation_backward
if IS_HALF:
    half_arithmetic = <size_t>bind_half_arithmetic


cdef inline bint is_plain(array) noexcept:
    return type(array) is cnp.ndarray and cnp.PyArray_ISCARRAY_RO(<cnp.ndarray>array)


cdef inline bint is_plain_weights(array, idx length) noexcept:
    return array is None or (
        is_plain(array) and (<cnp.ndarray>array).ndim == 1 and (<cnp.ndarray>array).shape[0] == length
        and cnp.PyArray_TYPE(<cnp.ndarray>array) == <int>(cnp.NPY_DOUBLE if IS_DOUBLE else cnp.NPY_FLOAT))


cdef inline char* data_of(array) noexcept:
    return NULL if array is None else cnp.PyArray_BYTES(<cnp.ndarray>array)


cdef inline bint is_plain_twin(out, cnp.ndarray x) noexcept:
    return (is_plain(out) and cnp.PyArray_ISWRITEABLE(<cnp.ndarray>out)
            and cnp.PyArray_TYPE(<cnp.ndarray>out) == cnp.PyArray_TYPE(x)
            and cnp.PyArray_SAMESHAPE(<cnp.ndarray>out, x))


cdef inline bint lies_apart(out, array) noexcept:
    return (array is None or data_of(out) + cnp.PyArray_NBYTES(<cnp.ndarray>out) <= data_of(array)
            or data_of(array) + cnp.PyArray_NBYTES(<cnp.ndarray>array) <= data_of(out))


cdef struct PlainRows:
    Call call
    elem* x
    elem* out
    real* weight
    real* bias
    NormGroups groups
    double eps
    bint centred


cdef void bind_plain_rows(const Call* call, Job* job) noexcept nogil:
    cdef const PlainRows* rows = <const PlainRows*>call
    cdef Norm* blank = blank_norm(job)
    blank.x, blank.out, blank.weight, blank.bias = rows.x, rows.out, rows.weight, rows.bias
    blank.eps, blank.centred = rows.eps, rows.centred
    bind_groups(call, job, &rows.groups)


def normalize_plain_rows(cnp.ndarray x, weight, bias, axis, eps, bint centred, out):
    """Runs the commonest call of layer and RMS norm, which Python would take longer than a row to check.

    `x` is an array of this build's dtype. Returns None if anything else is out of the ordinary.
    """
    cdef idx size = cnp.PyArray_SIZE(x), length = x.shape[x.ndim - 1] if x.ndim else 0
    if not (size and length and is_plain(x) and is_plain_weights(weight, length)
            and is_plain_weights(bias, length) and type(axis) is int and axis == -1
            and type(eps) is float and 0 < <double>eps < INFINITY):
        return None
    if out is None:
        out = empty((<object>x).shape, x.descr)
    elif not (is_plain_twin(out, x) and (out is x or lies_apart(out, x)) and lies_apart(out, weight)
              and lies_apart(out, bias)):
        return None
    cdef PlainRows rows
    start_call(&rows.call)
    rows.x, rows.out = <elem*>data_of(x), <elem*>data_of(out)
    rows.weight, rows.bias = <real*>data_of(weight), <real*>data_of(bias)
    rows.groups, rows.eps, rows.centred = NormGroups(OVER_AXES, size // length, length, 1, 1), eps, centred
    run_call(bind_plain_rows, &rows.call)
    return out
