"""Entry points of ranking, scattering, sampling, rotating and bags. They trust their arguments."""

from fastnorm._native.indexing.bags cimport bind_bags
from fastnorm._native.indexing.ranking cimport bind_suppress, bind_top_k
from fastnorm._native.indexing.roi_align cimport bind_roi_align
from fastnorm._native.indexing.rotation cimport bind_rotate
from fastnorm._native.indexing.sampling cimport (
    BORDER, CUBIC, LINEAR, NEAREST, REFLECTION, ZEROS, bind_grid_sample)
from fastnorm._native.indexing.scattering cimport ADD, LARGER, MULTIPLY, REPLACE, SMALLER, bind_scatter
from fastnorm._native.simd.vector cimport IS_DOUBLE

scatter = <size_t>bind_scatter
grid_sample = <size_t>bind_grid_sample
roi_align = <size_t>bind_roi_align
rotate = <size_t>bind_rotate
embedding_bags = <size_t>bind_bags
if not IS_DOUBLE:
    top_k = <size_t>bind_top_k
    suppress = <size_t>bind_suppress

COMBINATIONS = dict(none=REPLACE, add=ADD, mul=MULTIPLY, max=LARGER, min=SMALLER)
MODES = dict(nearest=NEAREST, linear=LINEAR, cubic=CUBIC)
PADDINGS = dict(zeros=ZEROS, border=BORDER, reflection=REFLECTION)
