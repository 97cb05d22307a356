"""The entry point of LSTM and GRU layers. It trusts its arguments."""

from fastnorm._native.recurrent.cells cimport bind_cells
from fastnorm._native.simd.vector cimport LANES

lanes = LANES
cells = <size_t>bind_cells
