"""The formats in which a plan keeps a linear layer's constant weights.

A format is a row of a table here, and a file that packs and multiplies it. The first row that applies, and
whose `pack` accepts the weights, is taken. The last row of each table takes all weights.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, LARGEST_EXTENT, is_half
from fastnorm.arrays.memory import order_of
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.matmul import integer_weights, integers, nibbles, packing, products, rotated
from fastnorm.launch.matmul.integers import OutputStage
from fastnorm.launch.matmul.narrowing import FEWEST_NARROW, half_type_of
from fastnorm.launch.matmul.nibble_blocks import NibbleBlocks
from fastnorm.runtime.precision import QUANTIZING, demand

# The integer product rounds so many terms of a row together, and they must lie in one block of weights.
_SMALLEST_INTEGER_BLOCK = 32


class FloatWeights(NamedTuple):
    weight: np.ndarray  # with the axes (output, input)
    bias: np.ndarray | None
    input_dtype: np.dtype

    def widened(self) -> np.ndarray:
        """Return the weight in float32, which the kernel converts far sooner than NumPy does."""
        return (
            self.weight
            if not is_half(self.weight.dtype)
            else copied(NOW, self.weight, FLOAT32, order_of(self.weight))
        )


class _Unpackable(Protocol):
    def unpacker(self) -> Callable[[np.ndarray], None] | None: ...


_Source = TypeVar("_Source")
_Packed = TypeVar("_Packed", bound=_Unpackable)


class WeightFormat(NamedTuple, Generic[_Source, _Packed]):
    applies: Callable[[_Source], bool]  # at the precision in force
    pack: Callable[[_Source], _Packed | None]
    multiply: Callable[[Queue, Array, _Packed, Array, OutputStage], None]


class LinearWeights(NamedTuple):
    """A layer's weights in the format that was chosen for them."""

    format: WeightFormat[Any, Any]
    packed: _Unpackable

    def multiply(self, queue: Queue, x: Array, out: Array, stage: OutputStage) -> None:
        """Write ``x @ weights.T`` through the output stage, for an `x` of any rank."""
        self.format.multiply(queue, x, self.packed, out, stage)

    def unpacker(self) -> Callable[[np.ndarray], None] | None:
        """Return a function that writes the original weights back into an array, if the format can."""
        return self.packed.unpacker()


def _int8_applies(source: FloatWeights) -> bool:
    columns, depth = source.weight.shape
    return demand.precision == "int8" and rotated.bytes_pay(depth, columns, source.input_dtype)


def _int16_applies(source: FloatWeights) -> bool:
    columns, depth = source.weight.shape
    return demand.precision in QUANTIZING and integer_weights.quantizing_pays(
        depth, columns, source.input_dtype
    )


def _pack_floats(source: FloatWeights, half_type: np.dtype | None = None) -> packing.PackedWeights:
    columns, depth = source.weight.shape
    # Every plan shares the packed weights, so the rows of the first do not count.
    pairs = packing.pairs_pay(LARGEST_EXTENT, depth, columns, source.input_dtype)
    return packing.pack_weights(source.weight, source.bias, source.input_dtype, pairs, half_type)


def _halves_apply(source: FloatWeights) -> bool:
    return COMPUTE_TYPES[source.input_dtype] == FLOAT32 and source.weight.size >= FEWEST_NARROW


def _pack_halves(source: FloatWeights) -> packing.PackedWeights | None:
    half_type = half_type_of(source.weight)
    return None if half_type is None else _pack_floats(source, half_type)


def _multiply_floats(
    queue: Queue, x: Array, weights: packing.PackedWeights, out: Array, stage: OutputStage
) -> None:
    products.linear(queue, x, weights, None, stage.residual, stage.activation, out, stage.epilogue)


def _multiply_halves(
    queue: Queue, x: Array, weights: packing.PackedWeights, out: Array, stage: OutputStage
) -> None:
    queue.note(f"weights in {weights.weight.dtype}")
    _multiply_floats(queue, x, weights, out, stage)


def _integer_nibbles_apply(blocks: NibbleBlocks) -> bool:
    if demand.precision == "high" or blocks.size < _SMALLEST_INTEGER_BLOCK or not nibbles.rounding_pays():
        return False
    return blocks.may_quantize or (demand.precision in QUANTIZING and blocks.look_trained())


def _byte_nibbles_apply(blocks: NibbleBlocks) -> bool:
    is_allowed = blocks.may_quantize or demand.precision == "int8"
    return is_allowed and nibbles.takes_byte_rows(blocks.bits) and _integer_nibbles_apply(blocks)


FLOAT_FORMATS: Sequence[WeightFormat[FloatWeights, Any]] = (
    WeightFormat(_int8_applies, lambda source: rotated.quantize(source.widened()), rotated.linear),
    WeightFormat(
        _int16_applies,
        lambda source: integer_weights.quantize_int16(source.widened()),
        integers.linear,
    ),
    WeightFormat(_halves_apply, _pack_halves, _multiply_halves),
    WeightFormat(lambda _: True, _pack_floats, _multiply_floats),
)
NIBBLE_FORMATS: Sequence[WeightFormat[NibbleBlocks, Any]] = (
    WeightFormat(_byte_nibbles_apply, partial(nibbles.pack, row_bits=8), nibbles.linear),
    WeightFormat(_integer_nibbles_apply, partial(nibbles.pack, row_bits=16), nibbles.linear),
    WeightFormat(lambda _: True, nibbles.pack, nibbles.linear),
)


def pack_linear(table: Sequence[WeightFormat[_Source, _Packed]], source: _Source) -> LinearWeights:
    for row in table:
        if row.applies(source) and (packed := row.pack(source)) is not None:
            return LinearWeights(row, packed)
    raise AssertionError("the last format of a table takes all weights")
