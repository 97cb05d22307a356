"""The direct sum on inputs and weights that are quantized to int16, under ``precision="fast"``."""

import math

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.algorithms import winograd
from fastnorm.launch.conv.problem import Algorithm, Problem
from fastnorm.launch.matmul import integers
from fastnorm.launch.matmul.integer_weights import IntegerWeights, int16_cost, quantize_int16, quantizing_pays
from fastnorm.runtime.precision import QUANTIZING


def allows_int16(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
        problem.precision in QUANTIZING
        and geometry.groups == 1
        and problem.filters.is_constant
        and quantizing_pays(geometry.channels, geometry.outputs, problem.x.dtype, geometry.taps)
    )


def direct_cost(problem: Problem) -> float:
    """Return the cost of the best direct sum that the precision allows, as a share of that in float32."""
    geometry = problem.geometry
    return (
        min(int16_cost(geometry.channels, geometry.outputs, geometry.taps), 1) if allows_int16(problem) else 1
    )


def _cost(problem: Problem) -> float:
    """It must also beat Winograd's method in float32, which comes later in the table."""
    rival = winograd.cost(problem) if winograd.applies(problem) else 1
    return math.inf if rival < direct_cost(problem) else 0


def _pack(_: Queue, problem: Problem) -> IntegerWeights | None:
    filters = problem.filters
    return filters.cached("int16", lambda: quantize_int16(filters.constant(FLOAT32)))


def _launch(queue: Queue, problem: Problem, packed: IntegerWeights) -> None:
    x, residual, out, epilogue = problem.as_matrices(problem.x)
    stage = integers.OutputStage(
        None, problem.bias(queue).reshape(-1), residual, problem.activation, epilogue
    )
    integers.convolve(queue, x, None, packed, problem.geometry.windows, out, stage)


DIRECT_INT16 = Algorithm(allows_int16, _cost, _pack, _launch)
