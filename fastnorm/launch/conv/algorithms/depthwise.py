"""Convolution of each channel with a filter of its own."""

from dataclasses import replace

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.memory import overlaps
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue, launch_with_epilogue
from fastnorm.executor.signatures.base import POINT
from fastnorm.executor.signatures.convolution import BlockCall, BlockLayer
from fastnorm.launch.conv.algorithms.direct_rows import pack_by_output
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.conv.problem import Algorithm, Problem, always_pays
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import contiguous, copy, deliver
from fastnorm.launch.images import fitted, image_order

_WIDEST_COPIED_PANEL = 16


def _by_tap(queue: Queue, weight: Array) -> Array:
    return contiguous(queue, weight.reshape(weight.shape[0], -1).transpose(), weight.dtype)


def pack_by_tap(queue: Queue, filters: Filters, dtype: np.dtype) -> Array:
    return filters.packed(queue, dtype, _by_tap)


def suits_a_ring(geometry: Geometry) -> bool:
    """Return whether the kernel of mobile blocks has this convolution."""
    down, across = geometry.windows[-2:]
    return (
        geometry.is_depthwise
        and geometry.ndim == 4
        and across.size in (3, 5, 7)
        and across.stride <= 2
        and down.stride <= down.size <= 7
        and down.dilation == across.dilation == 1
    )


def _pack(queue: Queue, problem: Problem) -> Array:
    if problem.x_is_planar:
        return pack_by_output(queue, problem)
    return problem.apart_from_out(pack_by_tap(queue, problem.filters, problem.compute_type))


def _rings_pay(problem: Problem) -> bool:
    """A tall window reads each row often enough to repay a copy, if a ring then fits the first cache."""
    size = problem.windows.down.size
    return (
        size > 3
        and not problem.x_is_planar
        and problem.residual is None
        and problem.x.dtype == FLOAT32
        and suits_a_ring(problem.geometry)
        and problem.nominal_shape[2] >= 2 * size
        and kernels.products[FLOAT32].panel <= _WIDEST_COPIED_PANEL
    )


def _launch_rings(queue: Queue, problem: Problem, packed: Array) -> None:
    call = BlockCall(
        x=problem.x,
        expand=BlockLayer(),
        depthwise=BlockLayer(packed, problem.bias(queue), problem.activation),
        project=BlockLayer(),
        residual=None,
        out=problem.out,
        row_means=None,
        channels=problem.geometry.channels,
        down=problem.windows.down,
        across=problem.windows.across,
        multiply=kernels.products[FLOAT32].product,
    )
    launch_with_epilogue(
        queue, kernels.convolution[FLOAT32].mobile_block, call, problem.out, problem.epilogue
    )


def _launch(queue: Queue, problem: Problem, packed: Array) -> None:
    module, (_, down, across) = kernels.convolution[problem.x.dtype], problem.windows
    if not problem.x_is_planar and across.size in (3, 5, 7) and across.stride <= 2 and across.dilation == 1:
        is_3x3 = down[:3] == across[:3] and across.size == 3
        binder = module.depthwise_bands if is_3x3 else module.depthwise_runs
    elif problem.x_is_planar and down[:2] == across[:2] == (3, 1):
        binder = module.depthwise_3x3
    else:
        binder = module.depthwise
    # The rows of a volume's channel are not one span, which a fused epilogue needs.
    problem.launch(queue, binder, packed, fuses=not (problem.out_is_planar and problem.geometry.ndim == 5))


DEPTHWISE = Algorithm(lambda problem: problem.geometry.is_depthwise, always_pays, _pack, _launch)
DEPTHWISE_RINGS = Algorithm(_rings_pay, always_pays, _pack, _launch_rings)


def _reads_several_planes(problem: Problem) -> bool:
    geometry = problem.geometry
    is_volume = geometry.is_depthwise and geometry.ndim == 5
    return is_volume and (problem.windows.deep, geometry.padding_after[0]) != (POINT, 0)


def _split_into_layers(_: Queue, problem: Problem) -> list[Filters]:
    """Make Filters of each plane of taps. The first has the bias."""
    filters = problem.filters
    outputs, channels, layers, *plane = filters.shape
    shape = outputs, channels, 1, *plane

    def split() -> list[Filters]:
        return [
            filters.derived(filters.weight[..., layer, :, :], None if layer else filters.bias, shape)
            for layer in range(layers)
        ]

    return filters.cached("layers", split)


def _launch_layers(queue: Queue, problem: Problem, layers: list[Filters]) -> None:
    """A volume's depthwise convolution is a sum of those of its planes, one for each layer of taps."""
    x, out, (_, stride, dilation, before) = problem.x, problem.out, problem.windows.deep
    dtype, order, end = problem.compute_type, image_order(problem.out_is_planar, 5), before + x.shape[2]
    depth, span = end + max(problem.geometry.padding_after[0], 0), (out.shape[2] - 1) * stride + 1
    padded = queue.empty((*x.shape[:2], depth, *x.shape[3:]), dtype, order)
    for margin in (padded[:, :, :before], padded[:, :, end:]):
        copy(queue, margin, np.zeros((), dtype))
    copy(queue, padded[:, :, before:end], x)
    in_place = out.dtype == dtype and not overlaps(out, problem.filters.weight)
    total = out if in_place else queue.empty(out.shape, dtype, order)
    residual = problem.residual
    if residual is not None:
        residual = fitted(queue, residual, dtype, problem.out_is_planar)
    for number, filters in enumerate(layers):
        layer = replace(
            problem,
            x=padded[:, :, number * dilation : number * dilation + span : stride],
            residual=total if number else residual,
            out=total,
            filters=filters,
            windows=problem.windows._replace(deep=POINT),
            activation=problem.activation if filters is layers[-1] else NO_ACTIVATION,
            epilogue=None,
        )
        DEPTHWISE.attempt(queue, layer)
    deliver(queue, total, out)
    problem.run_epilogue(queue)


DEPTHWISE_VOLUME = Algorithm(_reads_several_planes, always_pays, _split_into_layers, _launch_layers)
