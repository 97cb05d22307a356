"""Applies operators to Tensors. It is compiled because small operations cost little besides this."""

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.ref cimport Py_INCREF
from cpython.weakref cimport PyWeakref_NewRef
from libc.math cimport isnormal
from libc.string cimport memcpy

import itertools
import sys
from functools import update_wrapper

import numpy as np

from fastnorm.arrays.arguments import Opaque, is_float
from fastnorm.arrays.region import placeholder
from fastnorm.operand.syntax import Operand
from fastnorm.operators.options import KeyOptions, ReduceOptions, ShapeOptions, TransposeOptions
from fastnorm.operators.shapes import RESHAPE, SLICE, TRANSPOSE
from fastnorm.tensor.modes import modes as thread_modes

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    """
    #define read_only_over(dtype, rank, shape, strides, data) \
        PyArray_NewFromDescr(&PyArray_Type, dtype, rank, shape, strides, data, 0, NULL)
    """
    cnp.ndarray read_only_over(cnp.dtype, int rank, cnp.npy_intp* shape, cnp.npy_intp* strides, void* data)

cdef enum:
    # Below this many elements, an operator's `run` would only hand them to NumPy.
    FEW = 256
    # The same for all the parts of a concatenation.
    FEW_JOINED = 1 << 16
    # NumPy sums a run of up to so many terms in eight lanes, and a longer one by halves.
    PAIRWISE_BLOCK = 128

cdef long long zeros[4]
cdef cnp.npy_intp no_strides[64]
cdef object tensor_type = None, new_object = object.__new__, modes = thread_modes
cdef object numbers = itertools.count(), frame_at = sys._getframe, new_array = np.array
cdef object add_up = np.add.reduce, subtract = np.subtract, multiply = np.multiply
cdef object concatenate = np.concatenate


def set_tensor_type(kind):
    """The class is defined in Python, from the methods that this module makes."""
    global tensor_type
    tensor_type = kind


cpdef bint is_tensor(value):
    return PyObject_TypeCheck(value, <PyTypeObject*>tensor_type)


cdef new_tensor(array, owned, source, origin):
    tensor = new_object(tensor_type)
    tensor._array = array
    tensor._owned = owned
    tensor._source = source
    tensor._origin = origin
    return tensor


cpdef fresh(array, owned=True, source=None):
    """Returns a Tensor of this very array."""
    tensor, watch = new_tensor(array, owned, source, None), modes.watch
    if watch is not None:
        watch.made(tensor)
    return tensor


cpdef user_frame(bint through_layers=True):
    """Returns the innermost frame outside fastnorm and NumPy, or None."""
    frame = frame_at(0)
    while frame is not None:
        module = frame.f_globals.get("__name__")
        if type(module) is not str or not (<str>module).startswith(("fastnorm.", "numpy.")):
            break
        if not through_layers and (<str>module).startswith("fastnorm.nn."):
            return None
        frame = frame.f_back
    return frame


cpdef origin_of_view(whole, origin_of_whole):
    """Returns the Origin (see callers.py) of a view that the user's code is making now."""
    frame = user_frame()
    if frame is None:
        return None
    wholes = (PyWeakref_NewRef(whole, None),)
    if origin_of_whole is not None:
        # In ``t.T[0][1] = 5``, the transpose is gone by the time of the write.
        for reference in origin_of_whole[2]:
            if reference() is not None:
                wholes = reference, wholes[0]
                break
    back = frame.f_back
    return (frame.f_code, frame.f_lasti), None if back is None else (back.f_code, back.f_lasti), wholes


cdef outline(value):
    """Returns read-only zeros of the same shape and dtype, which take no memory."""
    if not cnp.PyArray_Check(value):
        return None if value is None else placeholder(value.shape, value.dtype)
    cdef cnp.ndarray array = <cnp.ndarray>value
    Py_INCREF(array.descr)
    return read_only_over(array.descr, array.ndim, cnp.PyArray_DIMS(array), no_strides, zeros)


@cython.final
@cython.auto_pickle(False)
cdef class TapeEntry:
    """One applied operator. It keeps only the shape and dtype of an array that the gradient does not read."""

    cdef readonly object operator, options, inputs, sources, result, saved, number

    def __init__(self, operator, options, inputs, sources, result, saved=None):
        self.fill(operator, options, inputs, sources, result, saved)

    cdef TapeEntry fill(self, operator, options, inputs, sources, result, saved):
        self.operator, self.options, self.sources, self.saved = operator, options, sources, saved
        self.number = next(numbers)
        self.inputs = inputs if operator.keeps_inputs else [outline(value) for value in inputs]
        keeps_result = operator.keeps_result or (operator.takes_activation and options.activation)
        self.result = result if keeps_result else outline(result)
        modes.has_recorded = True
        return self

    def release(self):
        """Frees what it saved."""
        self.inputs, self.sources, self.result, self.options, self.saved = (), (), None, None, None


cdef tuple taped(operator, options, inputs, sources, result):
    """Returns the source of an operator's only result."""
    return (<TapeEntry>TapeEntry.__new__(TapeEntry)).fill(operator, options, inputs, sources, result, None), 0


def no_gradient(name):
    return TypeError(
        f"{name} has no gradient, so it would lose one; call it on t.detach() or under no_grad()"
    )


@cython.binding(True)
def apply(self, operator, inputs, options, prepared=None):
    """``Tensor._apply``: runs the operator, and puts it on the tape if an input needs a gradient."""
    cdef list arrays = [options], sources = []
    cdef bint records = False
    watch, saved, entry = modes.watch, None, None
    for value in inputs:
        source = None
        if is_tensor(value):
            value, source = value._array if watch is None else value._read(), value._source
            records |= source is not None
        elif value is not None and not cnp.PyArray_CheckExact(value) and isinstance(value, Operand):
            return value._apply(operator, inputs, options, prepared)
        arrays.append(value)
        sources.append(source)
    records = records and modes.recording
    if records and operator.saving is not None:
        result, saved = operator.saving(*arrays)
    elif prepared is None:
        result = operator.run(*arrays)
    else:
        result = operator.run(*arrays, prepared=prepared)
    cdef bint several = isinstance(result, tuple)
    if not (several or cnp.PyArray_CheckExact(result) or isinstance(result, Opaque)):
        result = np.asarray(result)
    if records and (several or is_float(result.dtype)):
        if operator.gradient is None:
            raise no_gradient(operator.name)
        entry = TapeEntry(operator, options, arrays[1:], sources, result, saved)
    if several:
        return tuple([fresh(part, True, entry and (entry, index)) for index, part in enumerate(result)])
    if not operator.is_view:
        return fresh(result, True, entry and (entry, 0))
    whole = inputs[0]
    view = fresh(result, whole._owned or result.base is None, entry and (entry, 0))
    view._origin = origin_of_view(whole, whole._origin)
    return view


# Each function below wraps a `general` method of Operand in a shortcut for its usual arguments. The shortcut
# gives what the method would, and declines while a trace is watching.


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


def binary(general, operator, ufunc, bint is_reflected=False):
    @cython.binding(True)
    def method(self, other):
        a, first, second, source = self._array, self._source, None, None
        if not is_few_of_any_float(a) or modes.watch is not None:
            return general(self, other)
        if type(other) is tensor_type:
            b, second = other._array, other._source
        elif (type(other) is float or type(other) is int) and is_few_floats(a):
            b = new_array(other, (<cnp.ndarray>a).descr)
        else:
            b = other
        if not (is_few_floats(b) and is_few_floats(a) or ufunc.signature is None and is_few_like(b, a)):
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


cdef tuple ALL_AXES = tuple([tuple(range(rank)) for rank in range(65)])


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


# A named tuple's own constructor is a Python function.
cdef object new_tuple = tuple.__new__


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


def squaring(general, square):
    @cython.binding(True)
    def method(self, exponent):
        is_square = type(exponent) is int and exponent == 2 and is_few_floats(self._array)
        return square(self) if is_square else general(self, exponent)

    return update_wrapper(method, general)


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
