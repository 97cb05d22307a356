"""The binders of the norm, resize, pooling and activation kernels, as addresses.

They trust their arguments: fastnorm.jobs checks them and hands over aligned arrays of this build's
dtype, with parameters in its compute type. Images have the axes (batch, channel, row, pixel).
"""

cimport numpy as cnp
from libc.math cimport INFINITY

from fastnorm._native.common.activation_passes cimport bind_activation, bind_activation_backward
from fastnorm._native.pool.max_2x2_gradient cimport bind_halving_backward
from fastnorm._native.pool.binder cimport bind_pool
from fastnorm._native.resize.bilinear cimport bind_resize
from fastnorm._native.pool.gradient cimport bind_pool_backward
from fastnorm._native.resize.signal_gradient cimport bind_signals_backward
from fastnorm._native.resize.coordinates cimport bind_sources
from fastnorm._native.pool.windows cimport bind_divisors
from fastnorm._native.norms.binders cimport (
    BIASES, CENTRED, INNER, MIDDLE, NORM_NUMBERS, NORM_VIEWS, OUT, OUTER, WEIGHTS, X, bind_by_channel,
    bind_channels_last_groups, bind_over_axes, bind_planar_groups)
from fastnorm._native.simd.vector cimport IS_DOUBLE, idx
from fastnorm._native.runtime._launch cimport run_call, start_call
from fastnorm._native.runtime.job cimport Call, View

from fastnorm._native.runtime._pool import empty

cnp.import_array()

norm_over_axes = <size_t>bind_over_axes
norm_by_channel = <size_t>bind_by_channel
norm_planar_groups = <size_t>bind_planar_groups
norm_channels_last_groups = <size_t>bind_channels_last_groups
resize = <size_t>bind_resize
signals_backward = <size_t>bind_signals_backward
resize_sources = <size_t>bind_sources
pool = <size_t>bind_pool
pool_backward = <size_t>bind_pool_backward
halving_backward = <size_t>bind_halving_backward
pool_divisors = <size_t>bind_divisors
add_and_activate = <size_t>bind_activation
activation_backward = <size_t>bind_activation_backward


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


def normalize_plain_rows(cnp.ndarray x, weight, bias, axis, eps, bint centred, out):
    """The commonest call of layer and RMS norm, checked here because Python would take longer than a row.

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
    cdef View views[NORM_VIEWS]
    cdef idx numbers[NORM_NUMBERS]
    cdef double reals[2]
    cdef Call call
    cdef int i
    for i in range(<int>NORM_VIEWS):
        views[i].data = NULL
    for i in range(<int>NORM_NUMBERS):
        numbers[i] = 0
    views[X].data, views[OUT].data = data_of(x), data_of(out)
    views[WEIGHTS].data, views[BIASES].data = data_of(weight), data_of(bias)
    numbers[OUTER], numbers[MIDDLE], numbers[INNER], numbers[CENTRED] = size // length, length, 1, centred
    reals[0], reals[1] = eps, 0
    start_call(&call)
    call.views, call.numbers, call.reals = views, numbers, reals
    run_call(bind_over_axes, &call)
    return out
