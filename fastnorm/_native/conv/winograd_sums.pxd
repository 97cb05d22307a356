# The gradient of Winograd's transformed filters.
#
# At each position in a tile it is the product of the transformed inputs, transposed, and the result's
# gradient, taken backwards through the output transform. A Job adds that up over some of the tiles.

from fastnorm._native.common.counting cimport ceil_div, even_share
from fastnorm._native.common.product cimport PANEL, TAPS_LEFT, Multiply, Product
from fastnorm._native.runtime.job cimport Job, Scratch, add_phase, outlined
from fastnorm._native.simd.vector cimport idx, real

cdef enum:
    # It is even, since the product writes its rows in pairs.
    TERMS_AT_ONCE = 96

# How the arguments of such a Job begin. Its shared scratch has the inputs, then the gradients as
# [position][panel][tile][channel], and then the place of each tile and of each term among the inputs.
cdef struct GradientSums:
    Scratch space
    Multiply multiply
    real* sums  # [position][term][output], with room for an even number of terms
    idx positions, terms, columns, tiles, sums_plane
    idx inputs_size, input_plane, gradient_plane
    bint accumulates


cdef inline real* gradients_of(const GradientSums* job, idx position, idx panel) noexcept nogil:
    cdef real* gradients = <real*>job.space.shared + job.inputs_size
    return gradients + position * job.gradient_plane + panel * PANEL * job.tiles


cdef inline idx* tile_places(const GradientSums* job) noexcept nogil:
    return <idx*>gradients_of(job, job.positions, 0)


cdef inline idx* term_places(const GradientSums* job) noexcept nogil:
    return tile_places(job) + job.tiles


cdef inline outlined sums_worker(void* context, idx start, idx stop, int _thread) noexcept nogil:
    cdef const GradientSums* job = <GradientSums*>context
    cdef idx panels = ceil_div(job.columns, PANEL), blocks = ceil_div(job.terms, TERMS_AT_ONCE)
    cdef idx task, position, panel, top
    cdef Product product = Product(NULL, NULL, tile_places(job), NULL, NULL, 0, job.tiles, 0, job.columns,
                                   even_share(job.tiles, 96), job.accumulates, NULL, NULL)
    for task in range(start, stop):
        position, panel = task // blocks // panels, task // blocks % panels
        top = task % blocks * TERMS_AT_ONCE
        product.left = <real*>job.space.shared + position * job.input_plane
        product.starts, product.right = term_places(job) + top, gradients_of(job, position, panel)
        product.result = job.sums + position * job.sums_plane + top * job.columns + panel * PANEL
        product.rows = min(<idx>TERMS_AT_ONCE, job.terms - top)
        product.columns = min(PANEL, job.columns - panel * PANEL)
        job.multiply(&product, TAPS_LEFT)


cdef inline void add_sums(Job* base) noexcept nogil:
    cdef const GradientSums* job = <GradientSums*>base.arguments
    base.shared_bytes = ((job.inputs_size + job.positions * job.gradient_plane) * sizeof(real)
                         + (job.tiles + job.terms) * sizeof(idx))
    add_phase(base, sums_worker,
              job.positions * ceil_div(job.columns, PANEL) * ceil_div(job.terms, TERMS_AT_ONCE), 1)
