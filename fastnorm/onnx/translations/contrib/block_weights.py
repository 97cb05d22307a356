"""These operators read weights of 2, 4 or 8 bits, which have a scale and a zero point for each block."""

import math

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, is_float
from fastnorm.graph.translating import as_traced, require
from fastnorm.onnx.translations.standard.gathers import check_indices
from fastnorm.onnx.translations.table import Context, known_array, standard, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import NibbleProductOptions
from fastnorm.operators.quantized import NIBBLE_PRODUCT

PRODUCT, GATHER = "com.microsoft.MatMulNBits", "com.microsoft.GatherBlockQuantized"
BLOCK_SIZES = [2**power for power in range(4, 17)]


def _fields(context: Context, packed: Traced, bits: int, count: int) -> Traced:
    """Unpack `count` fields along the last axis, starting with the lowest bits of each byte."""
    if bits < 8:
        of_bytes = (np.arange(256)[:, None] >> np.arange(0, 8, bits) & 2**bits - 1).astype(np.uint8)
        fields = np.take(as_traced(context.trace.made(of_bytes)), packed, 0)
        packed = fields.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    return packed[..., :count]


def _centred(levels: Traced, zeros: Traced | None, bits: int) -> Traced:
    """Without zero points, the middle code stands for zero."""
    return levels.astype(FLOAT32) - (2 ** (bits - 1) if zeros is None else zeros.astype(FLOAT32))


@translates(PRODUCT, bits=(2, 4, 8), block_size=BLOCK_SIZES, weight_prepacked=(0,))
def _matmul_nbits(
    context: Context,
    x: Traced,
    codes: Traced,
    scales: Traced,
    zeros: Traced | None = None,
    order: Traced | None = None,
    bias: Traced | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    accuracy_level: int = 0,
    bits: int = 4,
    weight_prepacked: int = 0,
) -> Traced:
    require(is_float(x.dtype), f"A must be of floats, not {x.dtype}")
    require(x.shape[-1:] == (K,) and codes.dtype == np.uint8, f"A must have {K} columns, and B be of uint8")
    blocks = -(-K // block_size)
    require(N >= 0, f"N must not be negative, and is {N}")

    def shaped(name: str, part: Traced, *row: int) -> Traced:
        """Files give these inputs either flat, or with a row for each column of the result."""
        fits = part.size == N * math.prod(row)
        require(
            fits, f"{name} must have shape {(N, *row)} for these K, N, bits and block_size, not {part.shape}"
        )
        return part.reshape(N, *row)

    codes, scales = shaped("B", codes, blocks, block_size * bits // 8), shaped("scales", scales, blocks)
    if zeros is not None and zeros.dtype == np.uint8:
        zeros = _fields(context, shaped("zero_points", zeros, -(-blocks * bits // 8)), bits, blocks)
    elif zeros is not None:
        zeros = shaped("zero_points", zeros, blocks)
    bias = None if bias is None else shaped("bias", bias)
    is_constant = all(part is None or known_array(part) is not None for part in (codes, scales, zeros))
    is_whole = zeros is None or zeros.dtype == np.uint8
    is_narrow = x.dtype.itemsize <= 4 and is_float(scales.dtype) and scales.dtype.itemsize <= 4
    if bits > 2 and is_constant and is_whole and is_narrow and order is None and K and N:
        # Only level 4 allows x to be quantized, and ONNX Runtime does so only for blocks up to this size.
        options = NibbleProductOptions(bits, accuracy_level == 4 and block_size <= 256)
        return apply(NIBBLE_PRODUCT, x, codes, scales, zeros, bias, options=options)
    levels, scales = _fields(context, codes, bits, block_size), scales.astype(FLOAT32)
    if order is None:
        weight = _centred(levels, None if zeros is None else zeros[..., None], bits) * scales[..., None]
        weight = weight.reshape(N, blocks * block_size)[:, :K]
    else:
        # `order` names the block whose scale and zero point each term has.
        check_indices(order)
        require(order.ndim == 1 and order.size >= K, f"g_idx must have {K} values, not shape {order.shape}")
        levels, order = levels.reshape(N, blocks * block_size)[:, :K], order[:K]
        weight = _centred(levels, None if zeros is None else zeros[:, order], bits) * scales[:, order]
    product = x @ weight.T
    return product if bias is None else product + bias


@translates(GATHER, keeps_type=False, bits=(2, 4, 8), block_size=BLOCK_SIZES)
def _gather_block_quantized(
    context: Context,
    codes: Traced,
    indices: Traced,
    scales: Traced,
    zeros: Traced | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Traced:
    """Only the rows that are gathered are dequantized. The reader has turned 4-bit tensors into bytes."""
    require(codes.dtype == np.uint8 and is_float(scales.dtype), f"data of {codes.dtype} is not supported")
    require(
        codes.ndim > 1 and gather_axis in (0, -codes.ndim) and quantize_axis in (-1, codes.ndim - 1),
        "data of uint8 must be gathered along its first axis, and quantized along its last",
    )
    *rows, depth = *codes.shape[:-1], codes.shape[-1] * 8 // bits
    blocks = -(-depth // block_size)
    require(scales.shape == (*rows, blocks), f"scales of shape {scales.shape} do not fit {codes.shape}")

    def gathered(table: Traced) -> Traced:
        return standard("Gather", context, table, indices)

    def by_term(by_block: Traced) -> Traced:
        return np.repeat(by_block, min(block_size, depth), -1)[..., :depth]

    if zeros is not None:
        fits = zeros.dtype == np.uint8 and zeros.shape == (*rows, -(-blocks * bits // 8))
        require(fits, f"zero points of {zeros.dtype} and shape {zeros.shape} do not fit {scales.shape}")
        zeros = by_term(_fields(context, gathered(zeros), bits, blocks))
    levels = _centred(_fields(context, gathered(codes), bits, depth), zeros, bits)
    return (levels * by_term(gathered(scales)).astype(FLOAT32)).astype(scales.dtype, copy=False)
