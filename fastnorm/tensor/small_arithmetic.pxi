# A part of _eager.pyx: shortcuts for the elementwise operations of small Tensors.

cdef enum:
    # Below this many elements, an operator's `run` would only hand them to NumPy.
    FEW = 256


cdef bint is_few_floats(array):
    if not cnp.PyArray_CheckExact(array):
        return False
    cdef int kind = cnp.PyArray_TYPE(<cnp.ndarray>array)
    return (kind == cnp.NPY_FLOAT or kind == cnp.NPY_DOUBLE) and cnp.PyArray_SIZE(<cnp.ndarray>array) < FEW


cdef bint is_few_of_any_float(array):
    return cnp.PyArray_CheckExact(array) and cnp.PyArray_SIZE(<cnp.ndarray>array) < FEW and (
        is_few_floats(array) or is_float(array.dtype))


cdef as_array(result):
    return result if cnp.PyArray_CheckExact(result) else cnp.PyArray_FROM_O(result)


def unary(general, operator, ufunc):
    @cython.binding(True)
    def method(self):
        x, source = self._array, self._source
        if not is_few_of_any_float(x) or modes.watch is not None:
            return general(self)
        result = as_array(ufunc(x))
        if source is not None:
            source = taped(operator, None, (x,), (source,), result) if modes.recording else None
        return new_tensor(result, True, source, None)

    return method


cdef type_of_number(ufunc, dtype, kind, bint is_first):
    """Beside bfloat16, NumPy may give a Python number another dtype than the array's."""
    return loop_types(ufunc, (kind, dtype))[0] if is_first else loop_types(ufunc, (dtype, kind))[1]


def binary(general, operator, ufunc, bint is_reflected=False):
    @cython.binding(True)
    def method(self, other):
        a, first, second, source = self._array, self._source, None, None
        if not is_few_of_any_float(a) or modes.watch is not None:
            return general(self, other)
        cdef bint is_number = type(other) is float or type(other) is int
        if type(other) is tensor_type:
            b, second = other._array, other._source
        elif is_number and is_few_floats(a):
            b = new_array(other, (<cnp.ndarray>a).descr)
        elif is_number and ufunc.signature is None:
            b = new_array(other, type_of_number(ufunc, a.dtype, type(other), is_reflected))
        else:
            b = other
        if not (is_few_floats(b) and is_few_floats(a)
                or ufunc.signature is None and (is_number or is_few_like(b, a))):
            return general(self, other)
        if is_reflected:
            a, b, first, second = b, a, second, first
        result = as_array(ufunc(a, b))
        if (first is not None or second is not None) and modes.recording:
            source = taped(operator, None, (a, b), (first, second), result)
        return new_tensor(result, True, source, None)

    return method


cdef bint is_few_like(array, model):
    return is_few_of_any_float(array) and (<cnp.ndarray>array).descr is (<cnp.ndarray>model).descr


def squaring(general, square):
    @cython.binding(True)
    def method(self, exponent):
        x = self._array
        is_square = type(exponent) is int and exponent == 2 and is_few_of_any_float(x) and x.dtype.kind == "f"
        return square(self) if is_square else general(self, exponent)

    return update_wrapper(method, general)
