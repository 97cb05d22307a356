"""Winograd's method along both axes of an image, for 3x3 windows at stride 1."""

import math
from functools import partial
from typing import NamedTuple

import numpy as np

from fastnorm import blas
from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.lengths import is_free
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.products import NO_QUANTIZER, QuantizerPointer
from fastnorm.executor.signatures.winograd import FilterTransformCall, WinogradCall
from fastnorm.launch.conv import winograd_costs
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.conv.remainders import restorer
from fastnorm.launch.conv.winograd_costs import MOST_CHANNELS, Sizes
from fastnorm.launch.conv.winograd_guard import allows_winograd, guard_gains, launch_guarded
from fastnorm.launch.matmul.packing import panels
from fastnorm.runtime import isa


class TransformedFilters(NamedTuple):
    packed: Array
    tile: int
    gains: Array  # what the guard weighs the channels by
    for_blas: bool = False
    quantizer: QuantizerPointer = NO_QUANTIZER  # null unless `packed` holds int16
    balance: np.ndarray | None = None  # what the channels are multiplied by before they are quantized
    in_depth: bool = False  # a volume's third axis is transformed too


def has_3x3_windows(geometry: Geometry) -> bool:
    """Whether the kernel takes the windows whole. They may be dilated, and have any depth."""
    *deep, down, across = geometry.windows
    return (
        down[:3] == across[:3] == (3, 1, down.dilation)
        and geometry.groups == 1
        and geometry.channels * (deep[0].size if deep else 1) <= MOST_CHANNELS
    )


def sizes_of(problem: Problem) -> Sizes:
    """A dilated convolution runs as undilated ones of its phases, and a volume as a batch of planes."""
    (batch, outputs, *planes, height, width), (deep, _, across) = problem.nominal_shape, problem.windows
    step, channels = across.dilation, problem.geometry.channels * deep.size
    images = batch * math.prod(planes) * step**2
    height, width = -(-height // step), -(-width // step)
    room = problem.filters.room(blas.backend(isa.current()) != "blas")
    return Sizes(images, channels, outputs, height, width, problem.in_plan, problem.packs_every_time, room)


def applies(problem: Problem) -> bool:
    return allows_winograd(problem) and has_3x3_windows(problem.geometry)


def cost(problem: Problem) -> float:
    return 0 if problem.requested == "winograd" else winograd_costs.relative_cost(sizes_of(problem))


def transform_filters(
    queue: Queue, weight: Array, tile: int, for_blas: bool, in_depth: bool = False, lasts: bool = False
) -> Array:
    weight = weight if in_depth else weight.reshape(weight.shape[0], -1, 3, 3)
    positions = (tile + 2) ** 2 * (4 if in_depth else 1)
    packed = panels(queue, weight.shape[0], weight.shape[1] * positions, FLOAT32, lasts)
    call = FilterTransformCall(weight=weight, packed=packed, tile=tile, for_blas=for_blas)
    queue.launch(kernels.products[FLOAT32].transform_filters, call)
    return packed


_transform_to_last = partial(transform_filters, lasts=True)


def _pack(queue: Queue, problem: Problem) -> TransformedFilters | None:
    filters, deep = problem.filters, problem.windows.deep
    if (gains := guard_gains(queue, filters)) is None:
        return None
    sizes = sizes_of(problem)
    tile = winograd_costs.choose_tile(sizes, (2, 4, 6))
    in_depth = deep[:3] == (3, 1, 1) and winograd_costs.depth_pays(sizes, problem.nominal_shape[2], tile)
    for_blas = (deep.size == 1 or in_depth) and blas.backend(isa.current()) == "blas"
    if problem.in_plan and not is_free(*problem.out.shape) and winograd_costs.remaking_pays(sizes, tile):
        packed = transform_filters(queue, filters.dense(queue, FLOAT32), tile, for_blas, in_depth)
    else:
        unpacker = None if for_blas or in_depth else partial(restorer, tile=tile)
        packed = filters.packed(
            queue, FLOAT32, _transform_to_last, tile, for_blas, in_depth, unpacker=unpacker
        )
    return TransformedFilters(packed, tile, gains, for_blas, in_depth=in_depth)


def launch(queue: Queue, problem: Problem, transformed: TransformedFilters) -> None:
    packed, tile, gains, for_blas, quantizer, balance, in_depth = transformed
    describe = partial(WinogradCall, balance=balance, tile=tile, in_depth=in_depth, quantizer=quantizer)
    binder, spacing = kernels.winograd[problem.x.dtype].convolve, problem.windows.across.dilation
    launch_guarded(queue, problem, binder, describe, packed, gains, for_blas, tile, spacing)


WINOGRAD = Algorithm(applies, cost, _pack, launch)
