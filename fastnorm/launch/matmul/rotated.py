"""Linear layers and 1x1 convolutions in rotated bytes, under ``precision="int8"``. See blas/rotated/."""

import hashlib
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.memory import overlaps, overlaps_askew
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue, launch_with_epilogue
from fastnorm.executor.signatures.integers import (
    CentresCall,
    IntegerKernels,
    RotatedLayerCall,
    RotatedPanelsCall,
)
from fastnorm.launch.elementwise.copies import contiguous, copied, copy, with_dense_rows
from fastnorm.launch.matmul import integers
from fastnorm.launch.matmul.integer_weights import IntegerWeights, balance_for
from fastnorm.launch.matmul.integers import OutputStage, as_matrix, matrix_of
from fastnorm.launch.matmul.packing import for_survey, lasting_panels
from fastnorm.launch.matmul.survey import feature_gains

_CHUNK = 64  # terms that one Hadamard matrix mixes
# The time of a layer in bytes as a share of that in int16, as measured on AVX2: the product's own, and what
# rotating each input adds, counted in columns. A smaller gain than the third is not worth the error.
# Arm's bytes gain more over its float32 than that, so the same layers pay there.
_PRODUCT_COST, _ROTATING_COST, _HIGHEST_COST = 0.66, 22, 0.92


class RotatedWeights(NamedTuple):
    module: IntegerKernels
    panels: np.ndarray
    factors: np.ndarray  # what each feature of a row is multiplied by before it is rotated

    def unpacker(self) -> None:
        """The original weights cannot be recovered."""


def _whole(count: int, multiple: int) -> int:
    return count + -count % multiple


def bytes_pay(depth: int, columns: int, dtype: np.dtype) -> bool:
    if dtype != FLOAT32 or not (depth and columns and kernels.integers[FLOAT32].has_byte_dot):
        return False
    padding = _whole(depth, _CHUNK) * _whole(columns, kernels.products[FLOAT32].panel) / (depth * columns)
    return padding * (_PRODUCT_COST + _ROTATING_COST / columns) < _HIGHEST_COST


def _signs(count: int) -> np.ndarray:
    """Make random signs, which are the same in every process and with every NumPy."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128().digest(count // 8), np.uint8))
    return 1 - 2 * bits.astype(FLOAT32)


def quantize(weight: np.ndarray) -> RotatedWeights | None:
    """Quantize floats with the axes (output, feature), or return None unless they look trained."""
    module, (columns, depth) = kernels.integers[FLOAT32], weight.shape
    if not (weight.flags.c_contiguous and weight.flags.aligned):
        weight = np.asarray(copied(NOW, weight, FLOAT32))
    if (gains := feature_gains(for_survey(NOW, weight), for_integers=True)) is None:
        return None
    row_factors = _signs(_whole(depth, _CHUNK)) / np.float32(_CHUNK**0.5)
    factors = row_factors.copy()
    if (balance := balance_for(gains)) is not None:
        row_factors[:depth] *= balance
        factors[:depth] *= np.divide(1, balance, out=np.zeros_like(balance), where=balance > 0)
    padded = _whole(columns, kernels.products[FLOAT32].panel)
    panels = lasting_panels(padded, module.rotated_words(depth), FLOAT32)
    NOW.launch(module.rotated_panels, RotatedPanelsCall(weight, factors, panels))
    return RotatedWeights(module, panels, row_factors)


def _centred(queue: Queue, x: Array, weights: IntegerWeights, columns: int) -> tuple[Array, Array]:
    """Find each image's centre, and its product with the weights."""
    images, depth = x.shape[0], x.shape[-1]
    centres = queue.empty((images, _whole(depth, _CHUNK)), FLOAT32)
    products = queue.empty((images, _whole(columns, kernels.products[FLOAT32].panel)), FLOAT32)
    queue.launch(weights.module.centres, CentresCall(x, centres))
    integers.linear(queue, centres[:, :depth], weights, products[:, :columns], OutputStage())
    return centres, products


def multiply(
    queue: Queue,
    x: Array,
    weights: RotatedWeights,
    out: Array,
    stage: OutputStage,
    finer: IntegerWeights | None = None,
) -> None:
    """`x` has the axes (image, row, pixel, channel). With the same weights in `finer`, images are centred."""
    queue.note("int8")
    x = with_dense_rows(queue, x)
    centres, products = (None, None) if finer is None else _centred(queue, x, finer, out.shape[-1])
    fits = as_matrix(queue, out) is not None and not overlaps(out, x)
    result, residual = out if fits else queue.empty(out.shape, out.dtype), stage.residual
    if residual is not None:
        if overlaps_askew(result, residual):
            residual = copied(queue, residual, residual.dtype)
        residual = matrix_of(queue, residual)
    call = RotatedLayerCall(
        image=x,
        factors=weights.factors,
        panels=weights.panels,
        out=matrix_of(queue, result),
        residual=residual,
        bias=None if stage.bias is None else contiguous(queue, stage.bias, FLOAT32),
        centres=centres,
        centre_products=products,
        activation=stage.activation,
    )
    launch_with_epilogue(queue, weights.module.rotated_layer, call, result, stage.epilogue)
    if not fits:
        copy(queue, out, result)


def linear(queue: Queue, x: Array, weights: RotatedWeights, out: Array, stage: OutputStage) -> None:
    """The rows of an `x` of any rank are not centred, so that none depends on another."""
    multiply(queue, matrix_of(queue, x)[None, None], weights, out, stage)
