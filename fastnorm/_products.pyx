"""The matrix product, built once for each type that kernels compute in. Convolutions call it by address."""

from fastnorm._native.common.product cimport CHUNK, PANEL
from fastnorm._native.simd.halves cimport CONVERTS_HALVES
from fastnorm._native.simd.vector cimport IS_DOUBLE, LANES
from fastnorm._native.attention.binder cimport FEWEST_QUANTIZED, bind_attention
from fastnorm._native.attention.cache cimport bind_extend
from fastnorm._native.attention.decoding cimport bind_decoding
from fastnorm._native.attention.gradient cimport bind_attention_gradient
from fastnorm.blas.matmul_binder cimport bind_matmul
from fastnorm.blas.microkernel cimport multiply
from fastnorm.blas.narrowing cimport bind_narrow
from fastnorm.blas.pack cimport bind_pack_filters, bind_pack_weights, bind_scale_weights, slab_of
from fastnorm.blas.survey cimport bind_survey
from fastnorm.blas.winograd_1d_filters cimport bind_transform_filters_1d
from fastnorm.blas.winograd_coverage cimport bind_coverage
from fastnorm.blas.winograd_filters cimport bind_transform_filters

lanes, panel, chunk = LANES, PANEL, CHUNK
fewest_quantized = FEWEST_QUANTIZED
converts_halves = <bint>CONVERTS_HALVES
product = <size_t>multiply
matmul = <size_t>bind_matmul
attention = <size_t>bind_attention
extend = <size_t>bind_extend
decoding = <size_t>bind_decoding
attention_gradient = <size_t>bind_attention_gradient
pack_weights = <size_t>bind_pack_weights
pack_filters = <size_t>bind_pack_filters
scale_weights = 0 if IS_DOUBLE else <size_t>bind_scale_weights
narrow = 0 if IS_DOUBLE else <size_t>bind_narrow
survey = 0 if IS_DOUBLE else <size_t>bind_survey
coverage = 0 if IS_DOUBLE else <size_t>bind_coverage
transform_filters = 0 if IS_DOUBLE else <size_t>bind_transform_filters
transform_filters_1d = 0 if IS_DOUBLE else <size_t>bind_transform_filters_1d


def slab_for(Py_ssize_t depth):
    return slab_of(depth)
