"""The right factor of a matrix product, laid out once for the microkernel."""

import itertools
from collections.abc import Callable
from typing import NamedTuple, overload

import numpy as np

from fastnorm._native.platform import _cpu
from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, is_half
from fastnorm.arrays.region import Region
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.products import PackCall, PackedFilters, ProductKernels, ScaleWeightsCall
from fastnorm.launch.elementwise.copies import contiguous, in_type
from fastnorm.launch.matmul.survey import feature_gains, powers_of_two
from fastnorm.runtime import isa
from fastnorm.runtime.huge_pages import in_weight_pages
from fastnorm.runtime.memory import CACHE_LINE
from fastnorm.runtime.precision import demand

# With fewer rows, terms or columns than these, scaling and correcting the rows costs what the pairs save.
_FEWEST_PAIRED = {"avx512": (24, 96, 96), "avx2": (24, 256, 256)}
# Each thread scales a copy of 80 whole rows, which must stay within its share of scratch.
_MOST_PAIRED_TERMS = 1 << 15
# Features that an output has only zeros for. With more, huge ones could pass for a well-spread row.
_MOST_IGNORED = 8
# What a feature's inputs may be multiplied by. Within it, the sum over a scaled column cannot overflow.
_BALANCE_RANGE = np.float32(2.0**-125), np.float32(2.0**-8)


class PackedWeights(NamedTuple):
    """A linear layer's weights, as one build of the product reads them. They hold on to no other array."""

    module: ProductKernels
    weight: np.ndarray
    bias: np.ndarray | None
    pair_scales: np.ndarray | None  # for the paired product; see blas/paired.pxd

    def unpacker(self) -> Callable[[np.ndarray], None]:
        """Return a function that writes the weights back into an array of their shape."""
        return self._unpack

    def _unpack(self, weight: np.ndarray) -> None:
        matrix = weight.squeeze(tuple(range(2, weight.ndim)))
        scales = None if is_half(self.weight.dtype) else self.pair_scales
        unpack(self.module, self.weight, matrix, self.module.slab_for(matrix.shape[1]), scales)


def unpack(
    module: ProductKernels,
    packed: np.ndarray,
    to: np.ndarray,
    slab: int,
    pair_scales: np.ndarray | None = None,
) -> None:
    """Copy packed[slab][panel][k][column] into to[column][k]."""
    (columns, depth), at = to.shape, 0
    for first, column in itertools.product(range(0, depth, slab), range(0, columns, module.panel)):
        block = to[column : column + module.panel, first : first + slab].T
        size = len(block) * (block.shape[1] + -block.shape[1] % module.lanes)
        found, at = packed[at : at + size].reshape(len(block), -1)[:, : block.shape[1]], at + size
        if pair_scales is not None:
            balance = pair_scales[len(pair_scales) - depth :][first : first + slab, None]
            found = found * pair_scales[column : column + block.shape[1]] * balance
        block[...] = found


def _packed_size(columns: int, depth: int, dtype: np.dtype) -> int:
    return (columns + -columns % kernels.products[FLOAT32 if is_half(dtype) else dtype].lanes) * depth


def constant_panels(columns: int, depth: int, dtype: np.dtype) -> np.ndarray:
    """Allocate a packed matrix now: whole vectors of columns, from the start of a cache line."""
    size = _packed_size(columns, depth, dtype)
    memory = NOW.empty((size + CACHE_LINE,), dtype)
    # While a call is recorded, this is a stand-in, which `start_of` does not take.
    first = -memory.ctypes.data % CACHE_LINE // dtype.itemsize
    return memory[first : first + size]


def lasting_panels(columns: int, depth: int, dtype: np.dtype) -> np.ndarray:
    """Allocate a packed matrix that its model keeps."""
    shared = in_weight_pages(_packed_size(columns, depth, dtype), dtype)
    return constant_panels(columns, depth, dtype) if shared is None else shared


def panels(queue: Queue, columns: int, depth: int, dtype: np.dtype, lasts: bool = False) -> Array:
    """Allocate a packed matrix on a queue. If it `lasts`, then its model keeps it."""
    if queue is NOW:
        return (lasting_panels if lasts else constant_panels)(columns, depth, dtype)
    return queue.empty((_packed_size(columns, depth, dtype),), dtype)


@overload
def as_factor(queue: Queue, array: np.ndarray, dtype: np.dtype) -> np.ndarray: ...
@overload
def as_factor(queue: Queue, array: Region, dtype: np.dtype) -> Array: ...
def as_factor(queue: Queue, array: Array, dtype: np.dtype) -> Array:
    """Return an array that the build for `dtype` reads. That for float32 widens the half types itself."""
    is_read = array.dtype == dtype or (dtype == FLOAT32 and is_half(array.dtype))
    return array if is_read and array.flags.aligned else in_type(queue, array, dtype)


def _fewest_paired() -> tuple[int, int, int] | None:
    return _FEWEST_PAIRED.get(isa.current()) if _cpu.HAS_ADDERS else None


def pairs_pay(rows: int, depth: int, columns: int, dtype: np.dtype) -> bool:
    return (
        (smallest := _fewest_paired()) is not None
        and COMPUTE_TYPES[dtype] == FLOAT32
        and demand.precision != "high"
        and depth <= _MOST_PAIRED_TERMS
        and all(size >= fewest for size, fewest in zip((rows, depth, columns), smallest))
    )


def _scale_for_pairs(module: ProductKernels, packed: np.ndarray, weight: np.ndarray) -> np.ndarray | None:
    """Scale the packed weights in place and return their scales, or leave them and return None."""
    columns, depth = weight.shape
    zeros, unread = np.full(columns + 16, depth, FLOAT32), np.zeros(depth, bool)
    gains = feature_gains(PackedFilters(packed, columns, depth, 1, module.slab_for(depth)), zeros=zeros)
    if gains is None:
        return None
    if zeros[:columns].max() > _MOST_IGNORED or zeros[:columns].all():
        # NumPy is slow to compare half types.
        is_zero = (weight.view(np.uint16) << 1 if is_half(weight.dtype) else weight) == 0
        unread, ignored = is_zero.all(0), is_zero.sum(1, dtype=np.int32)
        if ignored[ignored < depth].max() - unread.sum() > _MOST_IGNORED:
            return None
    least, most = _BALANCE_RANGE
    pair_scales = np.empty(2 * len(packed) // depth + depth, FLOAT32)
    pair_scales[-depth:] = np.maximum(powers_of_two(gains), least / most) * most
    NOW.launch(module.scale_weights, ScaleWeightsCall(packed, pair_scales, columns, depth))
    # The largest inputs would outlast the smallest balance, so a feature without weights gets none.
    pair_scales[-depth:][unread] = 0
    return pair_scales


def packed_filters(queue: Queue, weight: Array, groups: int = 1, lasts: bool = False) -> Array:
    """Pack dense weights with the axes (output, ...) as [group][panel][term][output]."""
    outputs = weight.shape[0] // groups
    depth = weight.size // weight.shape[0]
    filters = panels(queue, outputs, groups * depth, weight.dtype, lasts)
    call = PackCall(weight.reshape(groups, outputs, depth), filters)
    queue.launch(kernels.products[weight.dtype].pack_filters, call)
    return filters


def for_survey(queue: Queue, weight: Array, packed: Array | None = None) -> PackedFilters:
    """Pack weights with the axes (output, feature, ...) for the survey, unless they are `packed`."""
    (outputs, features, *_), depth = weight.shape, weight.size // weight.shape[0]
    if packed is None:
        packed = packed_filters(queue, contiguous(queue, weight, FLOAT32))
    return PackedFilters(packed, outputs, features, depth // features, depth)


def pack_weights(
    weight: np.ndarray,
    bias: np.ndarray | None,
    dtype: np.dtype,
    pairs: bool = False,
    half_type: np.dtype | None = None,
) -> PackedWeights:
    """`weight` has the axes (output, input), and `dtype` is that of the layer's input.

    `pairs` asks for the paired product, which is granted only to weights that look trained. The weights are
    kept in `half_type`, if one is given, which must hold them exactly.
    """
    dtype = COMPUTE_TYPES[dtype]
    module, factor = kernels.products[dtype], as_factor(NOW, weight, dtype)

    def packed_in(memory: np.ndarray) -> np.ndarray:
        NOW.launch(module.pack_weights, PackCall(factor, memory))
        return memory

    columns, depth = weight.shape
    packed = packed_in(lasting_panels(columns, depth, dtype if half_type is None else half_type))
    pair_scales = None
    if pairs:
        floats = packed if half_type is None else packed_in(constant_panels(columns, depth, dtype))
        pair_scales = _scale_for_pairs(module, floats, factor)
    return PackedWeights(module, packed, None if bias is None else bias.astype(dtype, "C"), pair_scales)
