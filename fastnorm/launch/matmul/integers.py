"""Convolutions and linear layers of integers. Here images have their channels last."""

from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.memory import overlaps_askew
from fastnorm.arrays.region import NeedsCopy, Region, as_region, broadcast_to
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.executor.signatures.base import FusedActivation, Window
from fastnorm.launch.conv.geometry import POINT
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.matmul.integer_weights import IntegerWeights
from fastnorm.launch.matmul.packing import contiguous

_UINT8 = np.dtype(np.uint8)


class Rounding(NamedTuple):
    """How ``sums * gains + bias`` become bytes: they are rounded within the limits, and `zero` is added.

    With a residual of bytes, ``rounded * gain + (residual - residual_zero) * residual_gain`` is rounded too.
    """

    zero: int = 0
    limits: tuple[int, int] = (0, 0)
    gain: float = 0
    residual_gain: float = 0
    residual_zero: int = 0
    mixed_limits: tuple[int, int] = (0, 0)


class OutputStage(NamedTuple):
    """Floats are ``activation(sums * gains + bias + residual)``."""

    gains: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    activation: FusedActivation = NO_ACTIVATION
    epilogue: Epilogue | None = None
    rounding: Rounding = Rounding()


def _adjoins(array: Array) -> bool:
    return (array.strides[-1] == array.itemsize or array.shape[-1] == 1) and array.flags.aligned


def as_matrix(queue: Queue, array: Array) -> Array | None:
    """A view with adjoining columns, if there is one."""
    try:
        matrix = as_region(array).reshape(-1, array.shape[-1])
    except NeedsCopy:
        return None
    return None if not _adjoins(array) else array.reshape(matrix.shape) if queue is NOW else matrix


def matrix_of(queue: Queue, array: Array) -> Array:
    found = as_matrix(queue, array)
    return as_matrix(queue, copied(queue, array, array.dtype)) if found is None else found


def _rows(queue: Queue, x: Array, zero: Array | None, weights: IntegerWeights) -> Array:
    module, depth = weights.module, weights.depth
    x = x if _adjoins(x) else copied(queue, x, x.dtype)
    if weights.format < module.BYTES:
        rows = queue.empty((*x.shape[:3], module.row_words(depth, weights.block)), FLOAT32)
    elif x.dtype == _UINT8 and x.shape[-1] % 4 == 0:
        return x
    else:
        rows = queue.empty((*x.shape[:3], depth + -depth % 4), _UINT8)
    queue.launch(module.rows, (x, rows, zero, weights.balance), (weights.block,))
    return rows


def _with_joined_taps(queue: Queue, x: Array, zero: Array, across: Window, width: int) -> Array:
    """Each pixel has the channels of a whole row of taps, which overlap its neighbours'.

    They are made up to whole words with whatever follows, which the weights have zeros for.
    """
    (batch, height, length, channels), before = x.shape, across.padding
    reach = max(before + length, (width - 1) * across.stride + across.size) + 3
    padded = queue.empty((batch, height, reach, channels), x.dtype)
    for margin in (padded[:, :, :before], padded[:, :, before + length :]):
        copy(queue, margin, broadcast_to(zero.reshape(()), margin.shape))
    copy(queue, padded[:, :, before : before + length], x)
    strides = *padded.strides[:2], across.stride * channels, 1
    shape = batch, height, width, -(-across.size * channels // 4) * 4
    return Region(shape, x.dtype, strides, padded.buffer, padded.offset)


def convolve(
    queue: Queue,
    x: Array,
    zero: Array | None,
    weights: IntegerWeights,
    windows: tuple[Window, ...] | None,
    out: Array,
    finish: OutputStage,
) -> None:
    """`zero` is that of an `x` of bytes. Without `windows` it is a linear layer, of any rank."""
    module, (down, across), columns = weights.module, windows or (POINT, POINT), out.shape[-1]
    queue.note("int8" if weights.format >= module.BYTES else "int16")
    x = x if windows else matrix_of(queue, x)[None, None]
    height, width = out.shape[1:3] if windows else x.shape[1:3]
    if down.size == across.size == 1 and not (down.padding or across.padding):
        x, down, across = x[:, :: down.stride, :: across.stride], POINT, POINT
    if weights.depth != x.shape[-1]:
        x, across = _with_joined_taps(queue, x, zero, across, width), POINT
    rows = _rows(queue, x, zero, weights)
    result = out if as_matrix(queue, out) is not None else queue.empty(out.shape, out.dtype)
    residual = finish.residual
    if residual is not None:
        residual = matrix_of(queue, residual.copy() if overlaps_askew(result, residual) else residual)
    bias, gains = (
        None if one is None else contiguous(queue, broadcast_to(one, (columns,)), FLOAT32)
        for one in (finish.bias, finish.gains)
    )
    arrays = [rows, weights.panels, as_matrix(queue, result), residual, bias, gains, zero]
    arrays += [weights.column_sums, *([result, *finish.epilogue.operands] if finish.epilogue else ())]
    (kind, slope), rounding = finish.activation, finish.rounding
    # The kernel reads signed bytes as unsigned ones that are 128 higher.
    residual_zero = rounding.residual_zero + 128 * (residual is not None and residual.dtype == np.int8)
    mixing = rounding.gain, rounding.residual_gain, -residual_zero * rounding.residual_gain
    sizes = weights.depth, weights.block, weights.column_size, height, width
    queue.launch(
        module.layer,
        arrays,
        (weights.format, weights.saturates, *sizes, kind, rounding.zero, *down, *across),
        (slope, *rounding.limits, *mixing, *rounding.mixed_limits),
        finish.epilogue.program if finish.epilogue else None,
    )
    if result is not out:
        copy(queue, out, result)
