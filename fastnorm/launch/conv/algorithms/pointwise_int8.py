"""A 1x1 convolution in rotated bytes, under ``precision="int8"``."""

import math

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.algorithms.direct_int16 import DIRECT_INT16
from fastnorm.launch.conv.problem import Algorithm, Problem, always_pays
from fastnorm.launch.matmul import rotated
from fastnorm.launch.matmul.integer_weights import IntegerWeights
from fastnorm.launch.matmul.integers import OutputStage

_Packed = tuple[rotated.RotatedWeights, IntegerWeights]

# With fewer pixels in an image, or fewer channels, centring it costs what the bytes save.
_FEWEST_PIXELS, _FEWEST_CHANNELS = 128, 128


def _applies(problem: Problem) -> bool:
    """A signal is an image of one row. It is left out: in a voice, bytes added 4% of error to save 4%."""
    _, _, channels, outputs, _ = problem.geometry
    return (
        problem.precision == "int8"
        and problem.geometry.ndim == 4
        and problem.filters.is_constant
        and problem.geometry.is_one_tap
        and problem.nominal_shape[2] > 1
        and math.prod(problem.nominal_shape[2:]) >= _FEWEST_PIXELS
        and min(channels, outputs) >= _FEWEST_CHANNELS
        and rotated.bytes_pay(channels, outputs, problem.x.dtype)
    )


def _pack(queue: Queue, problem: Problem) -> _Packed | None:
    filters, finer = problem.filters, DIRECT_INT16.pack(queue, problem)
    if finer is None:
        return None
    coarse = filters.cached("int8", lambda: rotated.quantize(filters.constant(FLOAT32)[:, :, 0, 0]))
    return None if coarse is None else (coarse, finer)


def _launch(queue: Queue, problem: Problem, packed: _Packed) -> None:
    (coarse, finer), (down, across) = packed, problem.geometry.windows
    x, residual, out, epilogue = problem.as_matrices(problem.x)
    stage = OutputStage(None, problem.bias(queue).reshape(-1), residual, problem.activation, epilogue)
    rotated.multiply(queue, x[:, :: down.stride, :: across.stride], coarse, out, stage, finer)


POINTWISE_INT8 = Algorithm(_applies, always_pays, _pack, _launch)
