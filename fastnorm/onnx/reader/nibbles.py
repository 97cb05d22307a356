"""Weights of type INT4 and UINT4, which a file packs two to a byte. Only the reader sees them."""

import math

import numpy as np
import onnx

from fastnorm._native.runtime import _pool
from fastnorm.graph.translating import require
from fastnorm.launch.matmul.nibble_blocks import split_nibbles

NIBBLE_TYPES = onnx.TensorProto.INT4, onnx.TensorProto.UINT4


def is_nibbles(array: np.ndarray) -> bool:
    return array.dtype.kind == "V" and array.dtype.name in ("int4", "uint4")


class Nibbles:
    """Each weight has a stand-in, an array of its shape and type that takes no memory."""

    def __init__(self) -> None:
        self.packed: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # the stand-in and its bytes, by its id

    @staticmethod
    def as_bytes(tensor: onnx.TensorProto) -> onnx.TensorProto:
        """Return a tensor with the same data, as a vector of bytes."""
        require(min(tensor.dims, default=0) >= 0, f"the data of {tensor.name!r} does not fit its shape")
        vector = onnx.TensorProto()
        vector.CopyFrom(tensor)
        vector.data_type, vector.dims[:] = onnx.TensorProto.UINT8, [(math.prod(tensor.dims) + 1) // 2]
        return vector

    def stand_in(self, tensor: onnx.TensorProto, packed: np.ndarray) -> np.ndarray:
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
        array = np.broadcast_to(np.zeros((), dtype), tensor.dims[:])
        self.packed[id(array)] = array, packed
        return array

    def _codes(self, array: np.ndarray, first: int, count: int) -> np.ndarray:
        packed = self.packed[id(array)][1][first // 2 : (first + count + 1) // 2]
        return split_nibbles(packed ^ 0x88 if array.dtype.name == "int4" else packed)[:count]

    def unsigned(self, matrix: np.ndarray, top: int, stop: int) -> np.ndarray:
        """Return rows of bytes or of a stand-in as uint8, from an even one on.

        Signed codes are raised by half their range.
        """
        rows = matrix[top:stop]
        if is_nibbles(matrix):
            return self._codes(matrix, top * rows.shape[1], rows.size).reshape(rows.shape)
        return rows.view(np.uint8) ^ 128 if rows.dtype == np.int8 else rows

    def widened(self, array: np.ndarray) -> np.ndarray:
        """Return a stand-in's elements as bytes, and any other array as it is."""
        if not is_nibbles(array):
            return array
        codes = self._codes(array, 0, array.size)
        return (codes.view(np.int8) - 8 if array.dtype.name == "int4" else codes).reshape(array.shape)

    def discard(self, key: int) -> None:
        """Give back the pages of a weight that nothing will read again."""
        if (found := self.packed.pop(key, None)) and found[1].flags.owndata:
            _pool.discard(found[1])
