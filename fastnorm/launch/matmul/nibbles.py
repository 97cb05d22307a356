"""Linear layers with 4-bit weights that are summed in floats, by blas/nibbles.pxd."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.integers import IntegerKernels, NibbleLayerCall
from fastnorm.executor.signatures.products import MultiplyPointer
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.matmul.integers import OutputStage, as_matrix, matrix_of
from fastnorm.launch.matmul.nibble_blocks import NibbleBlocks
from fastnorm.launch.matmul.packing import constant_panels, contiguous, launch_with_epilogue

_USUAL_ZERO = 8


class NibbleWeights(NamedTuple):
    module: IntegerKernels
    multiply: MultiplyPointer
    words: np.ndarray  # with the axes (vector of columns, block, word, lane)
    block: int
    has_zeros: bool

    def unpacker(self) -> Callable[[np.ndarray], None]:
        """Return a function that writes the codes back into an array of their shape."""
        return self._unpack

    def _unpack(self, codes: np.ndarray) -> None:
        words = np.ascontiguousarray(self.words[:, :, 1 + self.has_zeros :].transpose(0, 3, 1, 2))
        codes[...] = words.view(np.uint8).reshape(-1, *codes.shape[1:])[: len(codes)]


def pack(source: NibbleBlocks) -> NibbleWeights:
    codes, scales, zeros, *_ = source
    products, (columns, blocks, size) = kernels.products[FLOAT32], codes.shape
    has_zeros, lanes = bool((zeros != _USUAL_ZERO).any()), products.lanes
    heads = [scales, zeros] if has_zeros else [scales]
    parts = [*(head[..., None] for head in heads), np.ascontiguousarray(codes)]
    by_column = np.zeros((columns + -columns % lanes, blocks, len(heads) + size // 4), np.uint32)
    np.concatenate([part.view(np.uint32) for part in parts], -1, out=by_column[:columns])
    by_vector = by_column.reshape(-1, lanes, *by_column.shape[1:]).transpose(0, 2, 3, 1)
    words = constant_panels(columns, by_column[0].size, FLOAT32).view(np.uint32).reshape(by_vector.shape)
    words[...] = by_vector
    return NibbleWeights(kernels.integers[FLOAT32], products.product, words, 2 * size, has_zeros)


def linear(queue: Queue, x: Array, weights: NibbleWeights, out: Array, stage: OutputStage) -> None:
    """Write ``activation(x @ weights.T + bias)``, for an `x` of any rank."""
    result = out if as_matrix(queue, out) is not None else queue.empty(out.shape, out.dtype)
    call = NibbleLayerCall(
        x=matrix_of(queue, x),
        weights=weights.words,
        out=matrix_of(queue, result),
        bias=None if stage.bias is None else contiguous(queue, stage.bias, FLOAT32),
        multiply=weights.multiply,
        block=weights.block,
        has_zeros=weights.has_zeros,
        activation=stage.activation,
    )
    launch_with_epilogue(queue, weights.module.nibble_layer, call, result, stage.epilogue)
    if result is not out:
        copy(queue, out, result)
