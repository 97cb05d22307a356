"""Linear layers with 4-bit weights that are summed in floats, by blas/nibbles.pxd."""

from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.matmul.integers import as_matrix, matrix_of
from fastnorm.launch.matmul.packing import contiguous, panels
from fastnorm.runtime import isa

_USUAL_ZERO = 8


class NibbleWeights(NamedTuple):
    module: ModuleType
    multiply: int  # the address of the float microkernel
    words: np.ndarray  # with the axes (vector of columns, block, word, lane)
    block: int
    has_zeros: bool

    def unpacker(self) -> Callable[[np.ndarray], None]:
        """Return a function that writes the codes back into an array of their shape."""
        return self._unpack

    def _unpack(self, codes: np.ndarray) -> None:
        words = np.ascontiguousarray(self.words[:, :, 1 + self.has_zeros :].transpose(0, 3, 1, 2))
        codes[...] = words.view(np.uint8).reshape(-1, *codes.shape[1:])[: len(codes)]


def pack(codes: np.ndarray, scales: np.ndarray, zeros: np.ndarray) -> NibbleWeights:
    """`codes` has the axes (output, block, byte), with the earlier term in a byte's low half."""
    products, (columns, blocks, size) = kernels.products[FLOAT32], codes.shape
    has_zeros, lanes = bool((zeros != _USUAL_ZERO).any()), products.lanes
    heads = [scales, zeros] if has_zeros else [scales]
    parts = [*(one[..., None] for one in heads), np.ascontiguousarray(codes)]
    by_column = np.zeros((columns + -columns % lanes, blocks, len(heads) + size // 4), np.uint32)
    np.concatenate([one.view(np.uint32) for one in parts], -1, out=by_column[:columns])
    by_vector = by_column.reshape(-1, lanes, *by_column.shape[1:]).transpose(0, 2, 3, 1)
    words = panels(NOW, columns, by_column[0].size, FLOAT32).view(np.uint32).reshape(by_vector.shape)
    words[...] = by_vector
    return NibbleWeights(isa.integers(), products.product, words, 2 * size, has_zeros)


def linear(
    queue: Queue,
    x: Array,
    weights: NibbleWeights,
    bias: Array | None,
    activation: FusedActivation,
    out: Array,
    epilogue: Epilogue | None,
) -> None:
    """Write ``activation(x @ weights.T + bias)``, for an `x` of any rank."""
    result = out if as_matrix(queue, out) is not None else queue.empty(out.shape, out.dtype)
    bias = None if bias is None else contiguous(queue, bias, FLOAT32)
    arrays = [matrix_of(queue, x), weights.words, as_matrix(queue, result), bias]
    arrays += [result, *epilogue.operands] if epilogue else ()
    numbers = weights.multiply, weights.block, weights.has_zeros, activation[0]
    program = epilogue.program if epilogue else None
    queue.launch(weights.module.nibble_layer, arrays, numbers, activation[1:], program)
    if result is not out:
        copy(queue, out, result)
