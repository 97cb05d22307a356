"""Products of integers. Besides the instruction sets, it is built for each extension with dot products."""

cimport fastnorm._native.common.quantized as quantized
from fastnorm._native.simd.integer cimport BYTE_DOT_IS_SIGNED, BYTE_DOT_SATURATES, HAS_BYTE_DOT, HAS_PAIR_DOT
from fastnorm._native.simd.tiles cimport BYTE_STEP
from fastnorm._native.simd.vector cimport real
cimport fastnorm.blas.integers.formats as formats
from fastnorm.blas.integers.factors cimport bind_panels, bind_rows
from fastnorm.blas.integers.layer cimport bind_layer
from fastnorm.blas.integers.microkernel cimport multiply_int16
from fastnorm.blas.integers.quantize cimport quantize_panels, quantize_rows
from fastnorm.blas.integers.runs cimport LONG_RUN, SHORT_RUN, limit_for
from fastnorm.blas.integers.winograd cimport bind_winograd_layer
from fastnorm.blas.nibbles.layer cimport bind_nibble_layer
from fastnorm.blas.nibbles.weights cimport STRIP
cimport fastnorm.blas.rotated.layout as rotated
from fastnorm.blas.rotated.layer cimport bind_centres, bind_rotated_layer, bind_rotated_panels

cdef quantized.Quantizer functions
functions.multiply, functions.rows, functions.panels = multiply_int16, quantize_rows, quantize_panels

INT16 = <int>formats.INT16
PAIRS, BYTES, DEPTHWISE = <int>formats.PAIRS, <int>formats.BYTES, <int>formats.DEPTHWISE
has_pair_dot, has_byte_dot = <bint>HAS_PAIR_DOT, <bint>HAS_BYTE_DOT
byte_dot_is_signed, byte_dot_saturates = <bint>BYTE_DOT_IS_SIGNED, <bint>BYTE_DOT_SATURATES
byte_step = <int>BYTE_STEP
quantizer = <size_t>&functions
layer, winograd_layer = <size_t>bind_layer, <size_t>bind_winograd_layer
nibble_layer, strip = <size_t>bind_nibble_layer, <int>STRIP
rows = <size_t>bind_rows
panels = <size_t>bind_panels
rotated_layer = <size_t>bind_rotated_layer
rotated_panels = <size_t>bind_rotated_panels
centres = <size_t>bind_centres


def traits(int format):
    return formats.traits_of(format)


def run_limits(size_t address, Py_ssize_t words):
    """`address` is that of whole panels of bytes."""
    return limit_for(<real*>address, words, LONG_RUN), limit_for(<real*>address, words, SHORT_RUN)


def rotated_words(Py_ssize_t depth):
    return rotated.column_words(depth)


def block_of_terms(Py_ssize_t depth):
    return quantized.block_of_terms(depth)


def row_words(Py_ssize_t depth, Py_ssize_t block):
    return quantized.row_words(depth, block)


def column_words(Py_ssize_t depth):
    return quantized.column_words(depth)
