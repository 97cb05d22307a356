# A part of _eager.pyx: shortcuts for the reductions of small Tensors.

cdef enum:
    # NumPy sums a run of up to so many terms in eight lanes, and a longer one by halves.
    PAIRWISE_BLOCK = 128

cdef object add_up = np.add.reduce, subtract = np.subtract, multiply = np.multiply


cdef with_kept_axes(cnp.ndarray result, cnp.ndarray x, tuple axes):
    cdef cnp.npy_intp lengths[64]
    cdef cnp.PyArray_Dims shape
    cdef int axis
    shape.ptr, shape.len = &lengths[0], x.ndim
    for axis in range(x.ndim):
        lengths[axis] = x.shape[axis]
    for axis in axes:
        lengths[axis] = 1
    return cnp.PyArray_Newshape(result, &shape, cnp.NPY_CORDER)


cdef divide_all(cnp.ndarray values, Py_ssize_t count):
    """The values are a new, dense array of float32 or float64."""
    cdef bint is_double = cnp.PyArray_TYPE(values) == cnp.NPY_DOUBLE
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(values)):
        if is_double:
            (<double*>values.data)[i] /= <double>count
        else:
            (<float*>values.data)[i] /= <float>count
    return values


cdef cython.floating sum_as_numpy(const cython.floating* x, Py_ssize_t count) noexcept:
    cdef cython.floating lanes[8]
    cdef cython.floating total = 0
    cdef Py_ssize_t i, whole = count // 8 * 8
    if whole:
        memcpy(lanes, x, sizeof(lanes))
        for i in range(8, whole):
            lanes[i % 8] += x[i]
        total = lanes[0] + lanes[1] + (lanes[2] + lanes[3]) + (lanes[4] + lanes[5] + (lanes[6] + lanes[7]))
    for i in range(whole, count):
        total += x[i]
    return total


cdef bint vary_rows(cython.floating* out, const cython.floating* x, Py_ssize_t rows, Py_ssize_t count,
                    Py_ssize_t divisor) noexcept:
    """Returns False if a variance is one that NumPy might warn of."""
    cdef cython.floating squares[PAIRWISE_BLOCK]
    cdef cython.floating mean
    cdef Py_ssize_t row, i
    for row in range(rows):
        mean = sum_as_numpy(x, count) / <cython.floating>count
        for i in range(count):
            squares[i] = (x[i] - mean) * (x[i] - mean)
        out[row] = sum_as_numpy(&squares[0], count) / <cython.floating>divisor
        if not isnormal(out[row]):
            return False
        x += count
    return True


cdef variance_of_rows(cnp.ndarray x, bint keepdims, Py_ssize_t ddof):
    """Returns the variance along the last axis, or None if NumPy must take it."""
    cdef cnp.npy_intp lengths[64]
    cdef Py_ssize_t count = x.shape[x.ndim - 1], rows = cnp.PyArray_SIZE(x) // count
    if count > PAIRWISE_BLOCK or not cnp.PyArray_ISCARRAY_RO(x):
        return None
    memcpy(lengths, x.shape, x.ndim * sizeof(cnp.npy_intp))
    lengths[x.ndim - 1] = 1
    cdef cnp.ndarray out = cnp.PyArray_EMPTY(x.ndim - 1 + keepdims, lengths, cnp.PyArray_TYPE(x), 0)
    if cnp.PyArray_TYPE(x) == cnp.NPY_DOUBLE:
        return out if vary_rows(<double*>out.data, <double*>x.data, rows, count, count - ddof) else None
    return out if vary_rows(<float*>out.data, <float*>x.data, rows, count, count - ddof) else None


def variance(general):
    """The shortcut takes NumPy's own steps, and so has its bits. It leaves gradients to `general`."""
    @cython.binding(True)
    def method(self, axis=None, dtype=None, *, ddof=0, keepdims=False):
        x = self._array
        if not (is_few_floats(x) and dtype is None and type(ddof) is int and type(keepdims) is bool
                and modes.watch is None and (self._source is None or not modes.recording)):
            return general(self, axis, dtype, ddof=ddof, keepdims=keepdims)
        cdef int rank = (<cnp.ndarray>x).ndim
        cdef Py_ssize_t count = cnp.PyArray_SIZE(<cnp.ndarray>x) if rank else 0
        if count and axis is not None:
            count = (<cnp.ndarray>x).shape[axis % rank] if type(axis) is int and -rank <= axis < rank else 0
        if not 0 <= ddof < count:
            return general(self, axis, dtype, ddof=ddof, keepdims=keepdims)
        if axis in (-1, rank - 1) and (total := variance_of_rows(x, keepdims, ddof)) is not None:
            return new_tensor(total, True, None, None)
        deviations = subtract(x, divide_all(add_up(x, axis, None, None, True), count))
        total = as_array(add_up(multiply(deviations, deviations, deviations), axis, None, None, keepdims))
        return new_tensor(divide_all(total, count - ddof), True, None, None)

    return update_wrapper(method, general)


def reduction(general, operator, ufunc, bint averages=False):
    """The shortcut takes one axis or none, and no other argument."""
    reduce = ufunc.reduce

    @cython.binding(True)
    def method(self, *arguments, **keywords):
        x, source = self._array, self._source
        if keywords or len(arguments) > 1 or not is_few_floats(x) or modes.watch is not None:
            return general(self, *arguments, **keywords)
        cdef int rank = (<cnp.ndarray>x).ndim
        cdef Py_ssize_t size = cnp.PyArray_SIZE(<cnp.ndarray>x)
        axis = arguments[0] if arguments else None
        if not (size and (axis is None or type(axis) is int and -rank <= axis < rank)):
            return general(self, *arguments)
        if axis is None:
            # Given room for it, NumPy makes no scalar.
            result = reduce(x, None, None, cnp.PyArray_EMPTY(0, NULL, cnp.PyArray_TYPE(<cnp.ndarray>x), 0))
        else:
            result = as_array(reduce(x, axis))
        if averages:
            divide_all(result, size // cnp.PyArray_SIZE(<cnp.ndarray>result))
        if source is None or not modes.recording:
            return new_tensor(result, True, None, None)
        axes = ALL_AXES[rank] if axis is None else (axis % rank,)
        kept = with_kept_axes(result, x, axes)
        source = taped(operator, new_tuple(ReduceOptions, (axes, 0)), (x,), (source,), kept)
        source = taped(RESHAPE, new_tuple(ShapeOptions, (result.shape,)), (kept,), (source,), result)
        return new_tensor(result, True, source, None)

    return update_wrapper(method, general)
