"""A channels-last image into a few channels, with the lanes across the input's channels."""

import math

from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.elementwise.copies import contiguous

# The most terms that are summed without a break.
MOST_TERMS = 256
_MOST_OUTPUTS = 4
# What it costs to sum a vector's lanes, in multiply-adds of vectors.
_REDUCTION_COST = 4


def has_few_outputs(problem: Problem) -> bool:
    """Winograd's lanes run across the outputs, so very few are better summed directly."""
    geometry = problem.geometry
    return geometry.outputs <= _MOST_OUTPUTS and geometry.groups == 1 and problem.requested != "winograd"


def _applies(problem: Problem) -> bool:
    return not problem.x_is_planar and has_few_outputs(problem)


def _cost(problem: Problem) -> float:
    (_, _, channels, outputs, _), width = problem.geometry, problem.nominal_shape[-1]
    lanes, taps = kernels.products[problem.compute_type].lanes, problem.geometry.taps
    terms = taps * -(-channels // lanes)
    if terms > MOST_TERMS:
        return math.inf
    dots = (terms + _REDUCTION_COST) * outputs * (width + -width % lanes)
    return dots / (taps * channels * -(-outputs // lanes) * width)


def _by_output_and_tap(queue: Queue, weight: Array) -> Array:
    return contiguous(queue, weight.reshape(*weight.shape[:2], -1).swapaxes(1, 2), weight.dtype)


def _pack(queue: Queue, problem: Problem) -> Array:
    return problem.apart_from_out(problem.filters.packed(queue, problem.compute_type, _by_output_and_tap))


def _launch(queue: Queue, problem: Problem, packed: Array) -> None:
    problem.launch(queue, kernels.convolution[problem.x.dtype].few_outputs, packed)


FEW_OUTPUTS = Algorithm(_applies, _cost, _pack, _launch)
