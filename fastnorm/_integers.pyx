"""Products of integers. Besides the instruction sets, it is built for each with its dot products (VNNI)."""

from fastnorm._native.pool.bytes cimport bind_byte_pool
cimport fastnorm._native.common.narrow as narrow
from fastnorm._native.simd.integer cimport BYTE_DOT_SATURATES, HAS_BYTE_DOT
cimport fastnorm.blas.integers.microkernel as microkernel
from fastnorm.blas.integers.factors cimport bind_panels, bind_rows
from fastnorm.blas.integers.layer cimport bind_layer
from fastnorm.blas.integers.narrowing cimport narrow_panels, narrow_rows
from fastnorm.blas.nibbles cimport bind_nibble_layer

cdef narrow.Narrowing functions
functions.multiply, functions.rows, functions.panels = microkernel.multiply_narrow, narrow_rows, narrow_panels

NARROW, NIBBLES = <int>microkernel.NARROW, <int>microkernel.NIBBLES
PAIRS, BYTES, DEPTHWISE = <int>microkernel.PAIRS, <int>microkernel.BYTES, <int>microkernel.DEPTHWISE
has_byte_dot, byte_dot_saturates = <bint>HAS_BYTE_DOT, <bint>BYTE_DOT_SATURATES
narrowing = <size_t>&functions
layer = <size_t>bind_layer
nibble_layer = <size_t>bind_nibble_layer
rows = <size_t>bind_rows
panels = <size_t>bind_panels
max_pool = <size_t>bind_byte_pool


def block_of_terms(Py_ssize_t depth):
    return narrow.block_of_terms(depth)


def row_words(Py_ssize_t depth, Py_ssize_t block):
    return narrow.row_words(depth, block)


def column_words(Py_ssize_t depth):
    return narrow.column_words(depth)
