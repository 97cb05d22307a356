# The matrix product by BLAS.

from fastnorm._native.common.product cimport Product
from fastnorm._native.simd.vector cimport idx
from fastnorm._native.runtime.job cimport outlined

# BLAS's integers have 32 bits or 64, by its build. It takes them by address, so on a little-endian
# machine a small 64-bit one is right for both.
ctypedef long long blas_int
ctypedef void (*Sgemm)(char*, char*, blas_int*, blas_int*, blas_int*, float*, float*, blas_int*, float*,
                       blas_int*, float*, float*, blas_int*) noexcept nogil


cdef inline outlined multiply_with_blas(const Product* product, Sgemm sgemm,
                                        blas_int left_pitch) noexcept nogil:
    """It needs float32, evenly spaced rows, no taps and a right factor in one panel."""
    cdef blas_int rows = product.rows, columns = product.columns, depth
    cdef float one = 1, keep = 0
    cdef idx first
    for first from 0 <= first < product.depth by product.depth_block:
        depth = min(product.depth_block, product.depth - first)
        # BLAS is column-major, so it is asked for the transpose: right' @ left'.
        sgemm("N", "N", &columns, &rows, &depth, &one, <float*>product.right + first * columns, &columns,
              <float*>product.left + first, &left_pitch, &keep, <float*>product.result, &columns)
        keep = 1
