"""Winograd's method for 3x3 windows, and for larger or strided ones as sums of 3x3 parts.

Its kernel leaves out the tiles that it would get wrong, and a second Job sums those directly.
"""

import itertools
import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm import blas
from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.memory import overlaps
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue, Work
from fastnorm.executor.signatures.base import Pointer
from fastnorm.executor.signatures.convolution import ConvCall, FallbackCall
from fastnorm.executor.signatures.products import NO_QUANTIZER, QuantizerPointer
from fastnorm.executor.signatures.winograd import FilterTransformCall, WinogradCall
from fastnorm.launch.conv import winograd_costs
from fastnorm.launch.conv.algorithms.direct import pack_panels
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.conv.remainders import restorer
from fastnorm.launch.conv.winograd_costs import MOST_CHANNELS, SPLIT_TILE, Sizes
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.matmul.packing import for_survey, panels, queue_for
from fastnorm.launch.matmul.survey import tile_gains
from fastnorm.runtime import isa


class TransformedFilters(NamedTuple):
    packed: Array
    tile: int
    gains: Array  # what the guard weighs the channels by
    for_blas: bool = False
    quantizer: QuantizerPointer = NO_QUANTIZER  # null unless `packed` holds int16
    balance: np.ndarray | None = None  # what the channels are multiplied by before they are quantized


def has_3x3_windows(geometry: Geometry) -> bool:
    """Whether the kernel takes the windows whole. They may be dilated, and have any depth."""
    *deep, down, across = geometry.windows
    return (
        down[:3] == across[:3] == (3, 1, down.dilation)
        and geometry.groups == 1
        and geometry.channels * (deep[0].size if deep else 1) <= MOST_CHANNELS
    )


def _can_be_split(geometry: Geometry) -> bool:
    down, across = geometry.windows[-2:]
    is_plain = geometry.ndim == 4 and down.dilation == across.dilation == geometry.groups == 1
    return is_plain and min(down.size, across.size) > 1


def _part_offsets(size: int, stride: int) -> list[int]:
    """Return the first tap of each part of a window. A part has three taps that lie a stride apart."""
    return [tap for tap in range(size) if tap % (3 * stride) < stride]


def sizes_of(problem: Problem) -> Sizes:
    """A dilated convolution runs as undilated ones of its phases, and a volume as a batch of planes."""
    (batch, outputs, *planes, height, width), (deep, _, across) = problem.nominal_shape, problem.windows
    step, channels = across.dilation, problem.geometry.channels * deep.size
    images = batch * math.prod(planes) * step**2
    height, width = -(-height // step), -(-width // step)
    room = problem.filters.room(has_3x3_windows(problem.geometry) and blas.backend(isa.current()) != "blas")
    return Sizes(images, channels, outputs, height, width, problem.in_plan, problem.packs_every_time, room)


def applies(problem: Problem) -> bool:
    is_allowed = problem.requested != "direct" and problem.x.dtype != FLOAT64
    return is_allowed and (has_3x3_windows(problem.geometry) or _can_be_split(problem.geometry))


def cost(problem: Problem) -> float:
    if problem.requested == "winograd":
        return 0
    if has_3x3_windows(problem.geometry):
        return winograd_costs.relative_cost(sizes_of(problem))
    _, down, across = problem.windows
    parts = len(_part_offsets(down.size, down.stride)) * len(_part_offsets(across.size, across.stride))
    return winograd_costs.split_cost(sizes_of(problem), parts, down.size * across.size)


def guard_gains(queue: Queue, filters: Filters) -> Array | None:
    """Return None if the weights are known not to suit Winograd's method.

    Where they are not known yet, the kernel finds every tile uneven, which gives the same sums.
    """
    queue = queue_for(queue, filters.weight)

    def survey() -> Array:
        weight = filters.dense(queue, FLOAT32) if filters.unpadded is None else filters.unpadded
        return tile_gains(queue, for_survey(queue, weight))

    gains = filters.cached("gains", survey)
    return None if isinstance(gains, np.ndarray) and np.isnan(gains[0, 0]) else gains


def transform_filters(queue: Queue, weight: Array, tile: int, for_blas: bool) -> Array:
    weight = weight.reshape(weight.shape[0], -1, 3, 3)
    packed = panels(queue, weight.shape[0], weight.shape[1] * (tile + 2) ** 2, FLOAT32)
    call = FilterTransformCall(weight=weight, packed=packed, tile=tile, for_blas=for_blas)
    queue.launch(kernels.products[FLOAT32].transform_filters, call)
    return packed


def _transform_parts(queue: Queue, weight: Array, strides: tuple[int, int], for_blas: bool) -> Array:
    """The parts count as further channels, and are padded with zeros."""
    (outputs, channels, *sizes), (down, across) = weight.shape, strides
    corners = list(itertools.product(*map(_part_offsets, sizes, strides)))
    parts = queue.empty((outputs, len(corners), channels, 3, 3), FLOAT32)
    copy(queue, parts, np.zeros((), FLOAT32))
    for part, (y, x) in enumerate(corners):
        taps = weight[:, :, y : y + 3 * down : down, x : x + 3 * across : across]
        copy(queue, parts[:, part, :, : taps.shape[2], : taps.shape[3]], taps)
    return transform_filters(queue, parts, SPLIT_TILE, for_blas)


def _pack(queue: Queue, problem: Problem) -> TransformedFilters | None:
    filters, (deep, down, across) = problem.filters, problem.windows
    if (gains := guard_gains(queue, filters)) is None:
        return None
    for_blas = deep.size == 1 and blas.backend(isa.current()) == "blas"
    if has_3x3_windows(problem.geometry):
        tile = winograd_costs.choose_tile(sizes_of(problem), (2, 4, 6))
        unpacker = None if for_blas else partial(restorer, tile=tile)
        packed = filters.packed(queue, FLOAT32, transform_filters, tile, for_blas, unpacker=unpacker)
    else:
        tile = SPLIT_TILE
        packed = filters.packed(queue, FLOAT32, _transform_parts, (down.stride, across.stride), for_blas)
    return TransformedFilters(packed, tile, gains, for_blas)


def _prepare_fallback(
    filters: Filters, template: ConvCall, dtype: np.dtype, tile: int, program: np.ndarray | None, queue: Queue
) -> Work:
    """Make the Job that sums uneven tiles directly. Most data has none, so its filters are packed late."""
    binder, packed = kernels.convolution[dtype].winograd_fallback, pack_panels(queue, filters, FLOAT32, 1)

    def launch_fallback(arrays: Sequence[Array | None]) -> None:
        x, bias, residual, out, uneven, *program_views = arrays
        assert x is not None and out is not None and uneven is not None
        conv = template._replace(x=x, filters=packed, bias=bias, residual=residual, out=out)
        views = [view for view in program_views if view is not None]
        queue.launch(binder, FallbackCall(conv=conv, uneven=uneven, tile=tile), program, views)

    return launch_fallback


def launch(queue: Queue, problem: Problem, transformed: TransformedFilters) -> None:
    filters, epilogue, tile, dtype = problem.filters, problem.epilogue, transformed.tile, problem.x.dtype
    if isinstance(filters.weight, np.ndarray) and overlaps(problem.out, filters.weight):
        filters = Filters(filters.weight.copy(), None, filters.shape)
    (batch, _, *planes, height, width), step = problem.out.shape, problem.windows.across.dilation
    tiles_down, tiles_across = -(-height // (step * tile)), -(-width // (step * tile))
    uneven = queue.empty((batch * math.prod(planes) * step**2, tiles_down, tiles_across), np.dtype(bool))
    any_uneven, conv = queue.flag(), problem.call(queue, transformed.packed)
    # The outputs of a dilated tile are no box, so its epilogue is a Job of its own.
    fused = epilogue if step == 1 else None
    program, views = (fused.program, [problem.out, *fused.operands]) if fused else (None, [])
    with queue.within(blas.single_threaded_sgemm) if transformed.for_blas else nullcontext(0) as sgemm:
        call = WinogradCall(
            conv=conv,
            gains=transformed.gains,
            uneven=uneven,
            any_uneven=any_uneven,
            balance=transformed.balance,
            tile=tile,
            sgemm=Pointer(sgemm),
            quantizer=transformed.quantizer,
        )
        queue.launch(kernels.winograd[dtype].convolve, call, program, views)
    prepare = partial(_prepare_fallback, filters, conv, dtype, tile, program)
    queue.rarely(
        any_uneven, prepare, (conv.x, conv.bias, conv.residual, conv.out, uneven, *views), filters.weight
    )
    if not fused:
        problem.run_epilogue(queue)


WINOGRAD = Algorithm(applies, cost, _pack, launch)
