"""A plan's 1x1 convolution as a linear layer, whose rows are the pixels."""

import math

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import Region
from fastnorm.executor.queue import Queue
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.conv.problem import Algorithm, Problem, always_pays
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.images import image_order, is_matrix, sliced
from fastnorm.launch.matmul.integer_weights import int16_cost, quantizing_pays
from fastnorm.launch.matmul.packing import PackedWeights, pack_weights, pairs_pay
from fastnorm.launch.matmul.products import linear
from fastnorm.runtime.precision import QUANTIZING, effective

# The product has methods of its own for so few rows.
_FEW_PIXELS = 16
# With so few channels, an output stage in the registers saves more than pairing the terms.
_FEW_CHANNELS = 128
# A layer in a fused step takes about this share of its time alone, which int16 has to beat.
_FUSED_COST = 0.85


def _pixels(problem: Problem) -> int:
    return math.prod(problem.nominal_shape) // problem.geometry.outputs


def _pairs_terms(problem: Problem) -> bool:
    _, _, channels, outputs, _ = problem.geometry
    may_pair = problem.requested == "auto" and channels > _FEW_CHANNELS
    return may_pair and pairs_pay(_pixels(problem), channels, outputs, FLOAT32)


def is_plain_product(geometry: Geometry, pixels: int, precision: str) -> bool:
    """Return whether a plan's float32 layer is 1x1, and is best as a direct sum in a fused step."""
    channels, outputs = geometry.channels, geometry.outputs
    is_quantized = effective(precision) in QUANTIZING and quantizing_pays(channels, outputs, FLOAT32)
    return (
        geometry.is_pointwise
        and pixels > _FEW_PIXELS
        and not (channels > _FEW_CHANNELS and pairs_pay(pixels, channels, outputs, FLOAT32))
        and not (is_quantized and int16_cost(channels, outputs) < _FUSED_COST)
    )


def _applies(problem: Problem) -> bool:
    """The linear layer is taken only where it has a method that the direct kernel lacks."""
    return (
        problem.in_plan
        and problem.geometry.is_one_tap
        and problem.x.dtype == FLOAT32
        and all(array is None or is_matrix(array) for array in (problem.x, problem.residual, problem.out))
        and (_pixels(problem) <= _FEW_PIXELS or _pairs_terms(problem))
    )


def _pack(_: Queue, problem: Problem) -> PackedWeights | None:
    filters, pairs = problem.filters, _pairs_terms(problem)
    weight, bias = filters.weight, filters.bias
    if not isinstance(weight, np.ndarray) or isinstance(bias, Region):
        return None

    def pack() -> PackedWeights:
        matrix = weight.reshape(filters.shape[:2])
        return pack_weights(matrix, None if bias is None else bias.reshape(-1), FLOAT32, pairs)

    return filters.cached(("matrix", pairs), pack, lambda _, packed: packed.unpacker())


def _launch(queue: Queue, problem: Problem, packed: PackedWeights) -> None:
    x = sliced(problem.x, [slice(None, None, window.stride) for window in problem.geometry.windows])
    x = x if is_matrix(x) else copied(queue, x, x.dtype, image_order(False, x.ndim))
    x, residual, out, epilogue = problem.as_matrices(x)
    linear(queue, x, packed, None, residual, problem.activation, out, epilogue)


POINTWISE = Algorithm(_applies, always_pays, _pack, _launch)
