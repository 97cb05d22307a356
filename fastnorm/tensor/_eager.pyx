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
from fastnorm.operators.elementwise import loop_types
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

cdef long long zeros[4]
cdef cnp.npy_intp no_strides[64]
cdef object tensor_type = None, new_object = object.__new__, modes = thread_modes
cdef object numbers = itertools.count(), frame_at = sys._getframe, new_array = np.array
# A named tuple's own constructor is a Python function.
cdef object new_tuple = tuple.__new__
cdef tuple ALL_AXES = tuple([tuple(range(rank)) for rank in range(65)])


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


# The functions in these files wrap a `general` method of Operand in a shortcut for its usual arguments. The
# shortcut gives what the method would, and declines while a trace is watching.
include "small_arithmetic.pxi"
include "small_reductions.pxi"
include "views_and_joins.pxi"
