"""Winograd's kernels leave out the tiles that they would get wrong, and a second Job sums those directly."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np

from fastnorm import blas
from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.memory import overlaps
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue, Signature, Work
from fastnorm.executor.signatures.base import Binder, Pointer
from fastnorm.executor.signatures.convolution import FallbackCall
from fastnorm.executor.signatures.winograd import GuardedCall
from fastnorm.launch.conv.algorithms.direct import has_panels, pack_panels
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.problem import Problem
from fastnorm.launch.elementwise.copies import queue_for
from fastnorm.launch.matmul.packing import for_survey
from fastnorm.launch.matmul.survey import tile_gains


def allows_winograd(problem: Problem) -> bool:
    return problem.requested != "direct" and problem.x.dtype != FLOAT64


def guard_gains(queue: Queue, filters: Filters) -> Array | None:
    """Return None if the weights are known not to suit Winograd's method.

    Where they are not known yet, the kernel finds every tile uneven, which gives the same sums.
    """
    queue = queue_for(queue, filters.weight)

    def survey() -> Array:
        weight = filters.dense(queue, FLOAT32) if filters.unpadded is None else filters.unpadded
        # A plan for signals of any length has packed them for the direct sum already.
        is_packed = filters.unpadded is None and has_panels(filters, FLOAT32, 1)
        packed = pack_panels(queue, filters, FLOAT32, 1) if is_packed else None
        return tile_gains(queue, for_survey(queue, weight, packed))

    gains = filters.cached("gains", survey)
    return None if isinstance(gains, np.ndarray) and np.isnan(gains[0, 0]) else gains


def _prepare_fallback(
    filters: Filters, template: FallbackCall, dtype: np.dtype, program: np.ndarray | None, queue: Queue
) -> Work:
    """Make the Job that sums uneven tiles directly. Most data has none, so its filters are packed late."""
    binder, packed = kernels.convolution[dtype].winograd_fallback, pack_panels(queue, filters, FLOAT32, 1)

    def launch_fallback(arrays: Sequence[Array | None]) -> None:
        x, bias, residual, out, uneven, *program_views = arrays
        assert x is not None and out is not None and uneven is not None
        conv = template.conv._replace(x=x, filters=packed, bias=bias, residual=residual, out=out)
        views = [view for view in program_views if view is not None]
        queue.launch(binder, template._replace(conv=conv, uneven=uneven), program, views)

    return launch_fallback


def launch_guarded(
    queue: Queue,
    problem: Problem,
    binder: Binder[Signature],
    describe: Callable[[GuardedCall], Signature],
    packed: Array,
    gains: Array,
    for_blas: bool,
    tile: int = 1,
    spacing: int = 1,
) -> None:
    """The kernel flags squares of `tile` by `tile` outputs, which lie `spacing` apart."""
    filters, out = problem.filters, problem.out
    if isinstance(filters.weight, np.ndarray) and overlaps(out, filters.weight):
        filters = Filters(filters.weight.copy(), None, filters.shape)
    (batch, _, *planes, height, width), span = out.shape, spacing * tile
    images = batch * math.prod(planes) * spacing**2
    uneven = queue.empty((images, -(-height // span), -(-width // span)), np.dtype(bool))
    any_uneven, conv = queue.flag(), problem.call(queue, packed)
    # Outputs that lie apart are no box, so their epilogue is a Job of its own.
    fused = problem.epilogue if spacing == 1 else None
    program, views = (fused.program, [out, *fused.operands]) if fused else (None, [])
    with queue.within(blas.single_threaded_sgemm) if for_blas else nullcontext(0) as sgemm:
        call = GuardedCall(conv=conv, gains=gains, uneven=uneven, any_uneven=any_uneven, sgemm=Pointer(sgemm))
        queue.launch(binder, describe(call), program, views)
    fallback = FallbackCall(conv=conv, uneven=uneven, tile=tile, spacing=spacing)
    prepare = partial(_prepare_fallback, filters, fallback, problem.x.dtype, program)
    queue.rarely(any_uneven, prepare, (conv.x, conv.bias, conv.residual, out, uneven, *views), filters.weight)
    if not fused:
        problem.run_epilogue(queue)
