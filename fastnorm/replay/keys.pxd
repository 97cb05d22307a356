# The key of a call: everything about its arguments except the elements and addresses of their arrays.

cimport numpy as cnp
from cpython.float cimport PyFloat_AS_DOUBLE
from cpython.long cimport PyLong_AsLongLongAndOverflow
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from fastnorm.arrays.extents cimport extents_meet

cdef enum:
    MOST_WORDS = 256
    # No single value takes more words.
    MOST_VALUE_WORDS = 24
    MOST_RANK = 8
    LONGEST_TEXT = 64
    LONGEST_SEQUENCE = 8

cdef enum Tag:
    NONE, TRUE, FALSE, INTEGER, REAL, TEXT, TUPLE, LIST, ARRAY, TENSOR, TAPED_TENSOR

cdef struct Key:
    int64_t words[MOST_WORDS]
    int size


cdef inline void add_word(Key* key, int64_t word) noexcept:
    key.words[key.size] = word
    key.size += 1


cdef inline bint has_room(const Key* key) noexcept:
    return key.size + 2 * MOST_VALUE_WORDS <= MOST_WORDS


cdef inline bint add_array(Key* key, cnp.ndarray array) noexcept:
    """Like the other adders, this returns False for a value that the cache does not take."""
    cdef int axis, rank = cnp.PyArray_NDIM(array)
    cdef int64_t number = cnp.PyArray_TYPE(array)
    if rank > MOST_RANK or not (cnp.PyArray_ISALIGNED(array) and cnp.PyArray_ISNOTSWAPPED(array)):
        return False
    if not (number <= cnp.NPY_DOUBLE or number == cnp.NPY_FLOAT16 or cnp.PyTypeNum_ISUSERDEF(number)):
        return False
    add_word(key, <int>ARRAY | rank << 8 | cnp.PyArray_ISWRITEABLE(array) << 16 | number << 24)
    for axis in range(rank):
        add_word(key, cnp.PyArray_DIM(array, axis))
        add_word(key, cnp.PyArray_STRIDE(array, axis))
    return True


cdef inline bint add_simple(Key* key, value) except -1:
    """Adds None, a bool, an int, a float or a str."""
    cdef int overflows = 0
    cdef double real
    cdef const char* text
    cdef Py_ssize_t length
    if value is None or value is True or value is False:
        add_word(key, NONE if value is None else TRUE if value is True else FALSE)
    elif type(value) is int:
        add_word(key, INTEGER)
        add_word(key, PyLong_AsLongLongAndOverflow(value, &overflows))
    elif type(value) is float:
        real = PyFloat_AS_DOUBLE(value)
        add_word(key, REAL)
        memcpy(key.words + key.size, &real, sizeof(double))
        key.size += 1
    elif type(value) is str and len(<str>value) <= LONGEST_TEXT and is_ascii(value):
        text = PyUnicode_AsUTF8AndSize(value, &length)
        add_word(key, <int>TEXT | length << 8)
        key.words[key.size + length // 8] = 0
        memcpy(key.words + key.size, text, length)
        key.size += length // 8 + 1
    else:
        return False
    return not overflows


cdef extern from "Python.h":
    bint is_ascii "PyUnicode_IS_ASCII"(object)


cdef inline bint add_option(Key* key, value) except -1:
    if type(value) is not tuple and type(value) is not list:
        return add_simple(key, value)
    cdef tuple items = tuple(value)
    if len(items) > LONGEST_SEQUENCE:
        return False
    add_word(key, <int>(TUPLE if type(value) is tuple else LIST) | len(items) << 8)
    for item in items:
        if not (has_room(key) and add_simple(key, item)):
            return False
    return True


cdef inline bint add_aliasing(Key* key, list values, cnp.ndarray out) except -1:
    """Each other array must be `out` itself, or lie apart from it."""
    cdef int64_t aliases = 0
    for value in values:
        aliases = aliases << 1 | (value is out)
        if value is not out and cnp.PyArray_CheckExact(value) and extents_meet(out, <cnp.ndarray>value):
            return False
    add_word(key, aliases)
    return len(values) < 63


cdef inline uint64_t hash_of(const Key* key) noexcept:
    cdef uint64_t mixed = 0
    cdef int i
    for i in range(key.size):
        mixed = (mixed ^ <uint64_t>key.words[i]) * 0x9E3779B97F4A7C15ULL
        mixed ^= mixed >> 32
    return mixed
