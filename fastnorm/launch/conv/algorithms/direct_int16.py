"""The direct sum on inputs and weights that are quantized to int16, under ``precision="fast"``."""

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.problem import Algorithm, Problem, always_pays
from fastnorm.launch.matmul import integers
from fastnorm.launch.matmul.integer_weights import IntegerWeights, quantize_int16, quantizing_pays


def allows_int16(problem: Problem) -> bool:
    geometry = problem.geometry
    return (
        problem.precision == "fast"
        and geometry.groups == 1
        and geometry.ndim == 4
        and problem.filters.is_constant
        and quantizing_pays(geometry.channels, geometry.outputs, problem.x.dtype)
    )


def _pack(_: Queue, problem: Problem) -> IntegerWeights | None:
    filters = problem.filters
    return filters.cached("int16", lambda: quantize_int16(filters.constant(FLOAT32)))


def _launch(queue: Queue, problem: Problem, packed: IntegerWeights) -> None:
    x, residual, out, epilogue = problem.as_matrices(problem.x)
    stage = integers.OutputStage(
        None, problem.bias(queue).reshape(-1), residual, problem.activation, epilogue
    )
    integers.convolve(queue, x, None, packed, problem.geometry.windows, out, stage)


DIRECT_INT16 = Algorithm(allows_int16, always_pays, _pack, _launch)
