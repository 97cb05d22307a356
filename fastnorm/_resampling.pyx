"""The binders of the filtered resize, as addresses. The float32 build also takes uint8 and uint16."""

from fastnorm._native.resize.nearest_bytes cimport bind_nearest_bytes
from fastnorm._native.resize.separable cimport bind_separable
from fastnorm._native.resize.filter_taps cimport bind_taps

nearest_bytes = <size_t>bind_nearest_bytes
separable = <size_t>bind_separable
taps = <size_t>bind_taps
