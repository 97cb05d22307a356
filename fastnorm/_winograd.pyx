"""Entry points of Winograd convolution and its gradient. They trust their arguments."""

from fastnorm._native.conv.winograd_1d cimport bind_winograd_1d
from fastnorm._native.conv.winograd_1d_gradient cimport bind_gradient_1d
from fastnorm._native.conv.winograd_binder cimport bind_convolve
from fastnorm._native.conv.winograd_gradient cimport bind_gradient
from fastnorm._native.conv.winograd_taps cimport bind_taps
from fastnorm._native.conv.winograd_transforms cimport MOST_POINTS, filter_matrix

convolve = <size_t>bind_convolve
convolve_1d = <size_t>bind_winograd_1d
gradient = <size_t>bind_gradient
gradient_1d = <size_t>bind_gradient_1d
gradient_taps = <size_t>bind_taps


def filter_transform(int tile):
    """The matrix that takes 3 taps to tile + 2 points, as a flat list."""
    cdef double matrix[MOST_POINTS * 3]
    filter_matrix(tile + 2, 3, matrix)
    return [matrix[i] for i in range(3 * (tile + 2))]
