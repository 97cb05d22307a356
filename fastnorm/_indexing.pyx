"""Entry points of ranking, scattering, sampling, rotating and bags. They trust their arguments."""

from fastnorm._native.indexing cimport sampling, scattering
from fastnorm._native.indexing.bags cimport bind_bags
from fastnorm._native.indexing.ranking cimport bind_suppress, bind_top
from fastnorm._native.indexing.regions cimport bind_regions
from fastnorm._native.indexing.rotation cimport bind_rotate
from fastnorm._native.simd.vector cimport IS_DOUBLE

scatter = <size_t>scattering.bind_scatter
sample = <size_t>sampling.bind_sample
align_regions = <size_t>bind_regions
rotate = <size_t>bind_rotate
bags = <size_t>bind_bags
if not IS_DOUBLE:
    top = <size_t>bind_top
    suppress = <size_t>bind_suppress

COMBINATIONS = dict(none=scattering.REPLACE, add=scattering.ADD, mul=scattering.MULTIPLY,
                    max=scattering.LARGER, min=scattering.SMALLER)
MODES = dict(nearest=sampling.NEAREST, linear=sampling.LINEAR, cubic=sampling.CUBIC)
PADDINGS = dict(zeros=sampling.ZEROS, border=sampling.BORDER, reflection=sampling.REFLECTION)
