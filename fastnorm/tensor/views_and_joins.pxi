# A part of _eager.pyx: shortcuts for views, and for joining small Tensors.

cdef enum:
    # Below this many elements in all the parts, a concatenation launches no kernel.
    FEW_JOINED = 1 << 16

cdef object concatenate = np.concatenate


cdef view_of(whole, array, operator, options_type, option):
    source = whole._source
    if source is not None and modes.recording:
        source = taped(operator, new_tuple(options_type, (option,)), (whole._array,), (source,), array)
    else:
        source = None
    return new_tensor(array, whole._owned, source, origin_of_view(whole, whole._origin))


cdef bint are_ints(tuple values):
    for value in values:
        if type(value) is not int:
            return False
    return True


cdef bint is_plain_index(part):
    if type(part) is not slice:
        return part is None or type(part) is int
    for end in ((<slice>part).start, (<slice>part).stop, (<slice>part).step):
        if end is not None and type(end) is not int:
            return False
    return True


def indexing(general):
    @cython.binding(True)
    def method(self, key):
        cdef tuple parts = key if type(key) is tuple else (key,)
        x = self._array
        if not cnp.PyArray_CheckExact(x) or modes.watch is not None:
            return general(self, key)
        for part in parts:
            if not is_plain_index(part):
                return general(self, key)
        parts += (Ellipsis,)
        return view_of(self, x[parts], SLICE, KeyOptions, parts)

    return update_wrapper(method, general)


def reversing(general):
    """`general` is the property ``T``."""
    def getter(self):
        x = self._array
        if not cnp.PyArray_CheckExact(x) or modes.watch is not None:
            return general.fget(self)
        return view_of(self, x.T, TRANSPOSE, TransposeOptions, ALL_AXES[(<cnp.ndarray>x).ndim][::-1])

    return property(getter)


def reshaping(general):
    @cython.binding(True)
    def method(self, *shape):
        cdef tuple lengths = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
        x = self._array
        if not (cnp.PyArray_CheckExact(x) and cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray>x)
                and are_ints(lengths) and modes.watch is None):
            return general(self, *shape)
        return view_of(self, cnp.PyArray_Reshape(<cnp.ndarray>x, lengths), RESHAPE, ShapeOptions, lengths)

    return update_wrapper(method, general)


cdef list arrays_to_join(parts):
    """Returns None unless all are Tensors of one float dtype, small together, that record no gradient."""
    cdef list arrays = []
    cdef Py_ssize_t size = 0
    for part in parts:
        if type(part) is not tensor_type or (part._source is not None and modes.recording):
            return None
        arrays.append(x := part._array)
        if not cnp.PyArray_CheckExact(x) or (<cnp.ndarray>x).descr is not (<cnp.ndarray>arrays[0]).descr:
            return None
        size += cnp.PyArray_SIZE(<cnp.ndarray>x)
    return arrays if 0 < size < FEW_JOINED and is_float(arrays[0].dtype) else None


cdef joined(list arrays, int axis):
    """Moves the bytes itself if all the arrays are in C order and fit together."""
    cdef cnp.ndarray first = arrays[0], part
    cdef cnp.npy_intp lengths[64]
    cdef Py_ssize_t rows = 1, row, size, pitch
    cdef int other
    memcpy(lengths, first.shape, first.ndim * sizeof(cnp.npy_intp))
    lengths[axis] = 0
    for part in arrays:
        if part.ndim != first.ndim or not cnp.PyArray_ISCARRAY_RO(part):
            return cnp.PyArray_Concatenate(arrays, axis)
        for other in range(first.ndim):
            if other != axis and part.shape[other] != lengths[other]:
                return cnp.PyArray_Concatenate(arrays, axis)
        lengths[axis] += part.shape[axis]
    for other in range(axis):
        rows *= lengths[other]
    cdef cnp.ndarray out = cnp.PyArray_EMPTY(first.ndim, lengths, cnp.PyArray_TYPE(first), 0)
    cdef char* to = out.data
    pitch = cnp.PyArray_NBYTES(out) // rows
    for part in arrays:
        size = cnp.PyArray_NBYTES(part) // rows
        for row in range(rows):
            memcpy(to + row * pitch, part.data + row * size, size)
        to += size
    return out


def joining(general):
    """`general` is ``__array_function__``, and the shortcut is for ``np.concatenate(parts, axis)``."""
    @cython.binding(True)
    def method(self, function, types, arguments, keywords):
        if function is concatenate and arguments and type(arguments[0]) in (list, tuple):
            axis = arguments[1] if len(arguments) == 2 else keywords.get("axis", 0)
            is_usual = len(arguments) + len(keywords) <= 2 and (not keywords or "axis" in keywords)
            arrays = arrays_to_join(arguments[0]) if is_usual and modes.watch is None else None
            if arrays is not None and type(axis) is int and -arrays[0].ndim <= axis < arrays[0].ndim:
                return new_tensor(joined(arrays, axis % arrays[0].ndim), True, None, None)
        return general(self, function, types, arguments, keywords)

    return update_wrapper(method, general)
