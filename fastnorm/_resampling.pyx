"""The binders of the filtered resize, as addresses. The float32 build also takes uint8 and uint16."""

from fastnorm._native.images.picking cimport bind_picking
from fastnorm._native.images.separable cimport bind_separable
from fastnorm._native.images.taps cimport bind_taps

picking = <size_t>bind_picking
separable = <size_t>bind_separable
taps = <size_t>bind_taps
