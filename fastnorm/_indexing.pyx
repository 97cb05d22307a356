"""Entry points of ranking, scattering, sampling, rotating and bags. They trust their arguments."""

from fastnorm._native.indexing.bags cimport bind_bags
from fastnorm._native.indexing.ranking cimport bind_suppress, bind_top
from fastnorm._native.indexing.regions cimport bind_regions
from fastnorm._native.indexing.rotation cimport bind_rotate
from fastnorm._native.indexing.sampling cimport BORDER, CUBIC, LINEAR, NEAREST, REFLECTION, ZEROS, bind_sample
from fastnorm._native.indexing.scattering cimport ADD, LARGER, MULTIPLY, REPLACE, SMALLER, bind_scatter
from fastnorm._native.simd.vector cimport IS_DOUBLE

scatter = <size_t>bind_scatter
sample = <size_t>bind_sample
align_regions = <size_t>bind_regions
rotate = <size_t>bind_rotate
bags = <size_t>bind_bags
if not IS_DOUBLE:
    top = <size_t>bind_top
    suppress = <size_t>bind_suppress

COMBINATIONS = dict(none=REPLACE, add=ADD, mul=MULTIPLY, max=LARGER, min=SMALLER)
MODES = dict(nearest=NEAREST, linear=LINEAR, cubic=CUBIC)
PADDINGS = dict(zeros=ZEROS, border=BORDER, reflection=REFLECTION)
