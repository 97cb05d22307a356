"""The binders of the filtered resize. The float32 build also takes uint8, uint16 and maybe halves."""

from fastnorm._native.resize.filter_taps cimport bind_taps
from fastnorm._native.resize.nearest_bytes cimport bind_nearest_bytes
from fastnorm._native.resize.separable cimport bind_separable
from fastnorm._native.simd.halves cimport CONVERTS_HALVES

converts_halves = <bint>CONVERTS_HALVES

nearest_bytes = <size_t>bind_nearest_bytes
separable = <size_t>bind_separable
taps = <size_t>bind_taps
