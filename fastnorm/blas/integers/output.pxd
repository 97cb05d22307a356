# The output stage of a layer of integers whose result has floats.

from fastnorm._native.common.activation cimport GELU, Activation
from fastnorm._native.common.output_stage cimport OutputRows, write_output_rows
from fastnorm._native.runtime.job cimport View, outlined
from fastnorm._native.simd.vector cimport elem, idx, real
from fastnorm.blas.integers.gelu cimport write_rough_gelu

cdef struct FloatOutput:
    const View* out  # a matrix
    const View* bias
    const View* residual  # a matrix
    Activation activation
    bint is_rough  # the inputs were rounded, so GELU may be


cdef inline outlined write_floats(FloatOutput stage, real* sums, idx pitch, idx top, idx rows, idx first,
                                  idx columns) noexcept nogil:
    cdef idx step = stage.out.steps[0]
    cdef OutputRows tile = OutputRows(sums, NULL, NULL, <elem*>stage.out.data + top * step + first, rows,
                                      columns, pitch, 0, step)
    if stage.bias.data:
        tile.bias = <real*>stage.bias.data + first
    if stage.residual.data:
        tile.residual_step = stage.residual.steps[0]
        tile.residual = <elem*>stage.residual.data + top * tile.residual_step + first
    if stage.is_rough and stage.activation.kind == GELU:
        write_rough_gelu(&tile)
    else:
        write_output_rows(&tile, stage.activation)
