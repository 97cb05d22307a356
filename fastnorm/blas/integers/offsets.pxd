# Weights that do not fit in bytes once their zero point is taken off, as unsigned ones seldom do.
#
# Each is a signed byte plus its column's offset. So a sum lacks that offset times the sum of its row, which
# is the row's product with ones. It is kept in a spare vector of the result's row, from column `spare` on.

from fastnorm._native.runtime.job cimport outlined
from fastnorm._native.simd.bits cimport vint_add, vint_multiply
from fastnorm._native.simd.vector cimport LANES, idx, real, vec, vload, vload_some, vstore
from fastnorm.blas.integers.microkernel cimport IntegerProduct, multiply_integers


cdef inline outlined sum_each_row(IntegerProduct product, const real* ones, idx spare) noexcept nogil:
    product.right, product.columns, product.result = ones, LANES, product.result + spare
    multiply_integers(&product)


cdef inline outlined add_offsets(const IntegerProduct* product, const real* offsets, idx columns,
                                 idx spare) noexcept nogil:
    cdef idx rows = product.rows, pitch = product.pitch, c, _row
    cdef real* sums
    cdef vec offset
    for c from 0 <= c < columns by LANES:
        offset, sums = vload_some(offsets + c, columns - c), product.result
        for _row in range(rows):
            vstore(sums + c, vint_add(vload(sums + c), vint_multiply(vload(sums + spare), offset)))
            sums += pitch
