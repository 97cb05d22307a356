"""Linear layers with weights of 4 or 8 bits, packed as blas/nibbles/weights.pxd reads them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue, launch_with_epilogue
from fastnorm.executor.signatures.integers import IntegerKernels, NibbleLayerCall
from fastnorm.executor.signatures.products import MultiplyPointer
from fastnorm.launch.elementwise.copies import contiguous, copy
from fastnorm.launch.matmul.integer_weights import can_quantize
from fastnorm.launch.matmul.integers import OutputStage, as_matrix, matrix_of
from fastnorm.launch.matmul.narrowing import half_type_of
from fastnorm.launch.matmul.nibble_blocks import NibbleBlocks
from fastnorm.launch.matmul.packing import lasting_panels


class NibbleWeights(NamedTuple):
    module: IntegerKernels
    multiply: MultiplyPointer
    codes: np.ndarray  # with the axes (strip, word, column)
    scales: np.ndarray  # with the axes (strip, block, column)
    zeros: np.ndarray | None  # likewise
    bits: int
    block: int
    row_bits: int

    def unpacker(self) -> Callable[[np.ndarray], None]:
        """Return a function that writes the codes back into an array of their shape."""
        return self._unpack

    def _unpack(self, codes: np.ndarray) -> None:
        codes[...] = _by_column(self.codes, len(codes)).view(np.uint8).reshape(codes.shape)

    def unpack_scales(self, scales: np.ndarray) -> None:
        scales[...] = _by_column(self.scales, len(scales))


def _by_column(strips: np.ndarray, columns: int) -> np.ndarray:
    dense = NOW.empty(strips.mT.shape, strips.dtype)
    copy(NOW, dense, strips.mT)
    return dense.reshape(-1, strips.shape[1])[:columns]


def _in_strips(by_column: np.ndarray, width: int) -> np.ndarray:
    """Give a matrix the axes (strip, element, column). Zeros fill up the last strip."""
    (columns, length), dtype = by_column.shape, by_column.dtype
    whole, rest = divmod(columns, width)
    memory = lasting_panels(columns + -columns % width, -(-length * dtype.itemsize // 4), FLOAT32)
    strips = np.ndarray((whole + bool(rest), length, width), dtype, memory)
    if whole:
        copy(NOW, strips[:whole], by_column[: whole * width].reshape(whole, width, length).mT)
    if rest:
        strips[whole, :, :rest], strips[whole, :, rest:] = by_column[whole * width :].T, 0
    return strips


def rounding_pays() -> bool:
    """Whether rows of int16 multiply faster than floats, as pairs or as two signed bytes each."""
    return can_quantize(FLOAT32) or kernels.integers[FLOAT32].byte_dot_is_signed


def takes_byte_rows(bits: int) -> bool:
    return bits == 4 and kernels.integers[FLOAT32].has_byte_dot


def pack(source: NibbleBlocks, row_bits: int = 32) -> NibbleWeights:
    """With `row_bits` of 16 or 8 the inputs are rounded to integers, and otherwise the sums are of floats."""
    module, bits = kernels.integers[FLOAT32], source.bits
    # The words are moved as floats, which keeps their bits.
    words = np.require(source.codes, requirements=("C", "A")).reshape(len(source.codes), -1).view(FLOAT32)
    scales = source.scales.astype(half_type_of(source.scales) or FLOAT32, copy=False)
    zeros = None if source.zeros is None or (source.zeros == source.middle).all() else source.zeros
    return NibbleWeights(
        module,
        kernels.products[FLOAT32].product,
        _in_strips(words, module.strip),
        _in_strips(scales, module.strip),
        None if zeros is None else _in_strips(zeros, module.strip),
        bits,
        source.size,
        row_bits,
    )


def linear(queue: Queue, x: Array, weights: NibbleWeights, out: Array, stage: OutputStage) -> None:
    """Write ``activation(x @ weights.T + bias)``, for an `x` of any rank."""
    if weights.row_bits < 32:
        queue.note(f"int{weights.row_bits}")
    result = out if as_matrix(queue, out) is not None else queue.empty(out.shape, out.dtype)
    call = NibbleLayerCall(
        x=matrix_of(queue, x),
        codes=weights.codes,
        scales=weights.scales,
        zeros=weights.zeros,
        out=matrix_of(queue, result),
        bias=None if stage.bias is None else contiguous(queue, stage.bias, FLOAT32),
        multiply=weights.multiply,
        bits=weights.bits,
        block_shift=weights.block.bit_length() - 1,
        row_bits=weights.row_bits,
        activation=stage.activation,
    )
    launch_with_epilogue(queue, weights.module.nibble_layer, call, result, stage.epilogue)
    if result is not out:
        copy(queue, out, result)
