"""Convolutions and linear layers of integers. Here images have their channels last."""

from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.memory import overlaps_askew
from fastnorm.arrays.region import NeedsCopy, Region, as_region, broadcast_to
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue, launch_with_epilogue
from fastnorm.executor.signatures.base import POINT, FusedActivation, Window
from fastnorm.executor.signatures.integers import IntegerLayerCall, IntegerRowsCall, Requantization
from fastnorm.launch.elementwise.activations import NO_ACTIVATION
from fastnorm.launch.elementwise.copies import contiguous, copied, copy, has_dense_rows, with_dense_rows
from fastnorm.launch.matmul.integer_weights import IntegerWeights

_UINT8, _INT8 = np.dtype(np.uint8), np.dtype(np.int8)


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
    """What is done to a product's sums. Floats become ``activation(sums * gains + bias + residual)``."""

    gains: Array | None = None
    bias: Array | None = None
    residual: Array | None = None
    activation: FusedActivation = NO_ACTIVATION
    epilogue: Epilogue | None = None
    rounding: Rounding = Rounding()


def as_matrix(queue: Queue, array: Array) -> Array | None:
    """Return a view with adjoining columns, if there is one."""
    try:
        matrix = as_region(array).reshape(-1, array.shape[-1])
    except NeedsCopy:
        return None
    return None if not has_dense_rows(array) else array.reshape(matrix.shape) if queue is NOW else matrix


def matrix_of(queue: Queue, array: Array) -> Array:
    found = as_matrix(queue, array)
    return copied(queue, array, array.dtype).reshape(-1, array.shape[-1]) if found is None else found


def _rows(queue: Queue, x: Array, zero: Array | None, weights: IntegerWeights) -> Array:
    module, depth = weights.module, weights.depth
    is_signed = module.byte_dot_is_signed and weights.format == module.BYTES
    dtype, step = (_INT8, 4 * module.byte_step) if is_signed else (_UINT8, 4)
    if not module.traits(weights.format)["has_byte_rows"]:
        rows = queue.empty((*x.shape[:3], module.row_words(depth, weights.block)), FLOAT32)
    elif x.dtype == dtype and x.shape[-1] % step == 0:
        return x
    else:
        rows = queue.empty((*x.shape[:3], depth + -depth % step), dtype)
    queue.launch(module.rows, IntegerRowsCall(x, rows, zero, weights.balance, weights.block))
    return rows


def _with_joined_taps(queue: Queue, x: Array, zero: Array, across: Window, width: int) -> Array:
    """Give each pixel the channels of a whole row of taps, which overlap its neighbours'.

    They are made up to whole words with whatever follows, which the weights have zeros for.
    """
    (batch, height, length, channels), before = x.shape, across.padding
    reach = max(before + length, (width - 1) * across.stride + across.size) + 3
    padded = as_region(queue.empty((batch, height, reach, channels), x.dtype))
    for margin in (padded[:, :, :before], padded[:, :, before + length :]):
        copy(queue, margin, broadcast_to(zero.reshape(()), margin.shape))
    copy(queue, padded[:, :, before : before + length], x)
    strides = *padded.strides[:2], across.stride * channels, 1
    shape = batch, height, width, -(-across.size * channels // 4) * 4
    return Region(shape, x.dtype, strides, padded.buffer, padded.offset)


def _requantization(rounding: Rounding, residual: Array | None) -> Requantization:
    # The kernel reads signed bytes as unsigned ones that are 128 higher.
    residual_zero = rounding.residual_zero + 128 * (residual is not None and residual.dtype == np.int8)
    mixing = rounding.gain, rounding.residual_gain, -residual_zero * rounding.residual_gain
    return Requantization(rounding.zero, *rounding.limits, *mixing, *rounding.mixed_limits)


def convolve(
    queue: Queue,
    x: Array,
    zero: Array | None,
    weights: IntegerWeights,
    windows: tuple[Window, ...] | None,
    out: Array,
    stage: OutputStage,
) -> None:
    """`zero` is that of an `x` of bytes. Without `windows` it is a linear layer, of any rank."""
    module, columns = weights.module, out.shape[-1]
    queue.note("int8" if module.traits(weights.format)["has_byte_rows"] else "int16")
    if weights.is_transformed:
        queue.note("F(2,3)")
    x = x if windows else matrix_of(queue, x)[None, None]
    lengths = out.shape[1:-1] if windows else x.shape[1:-1]
    if windows and all(window.size == 1 and not window.padding for window in windows):
        x, windows = x[(slice(None), *(slice(None, None, window.stride) for window in windows))], None
    quantizes = x.dtype == FLOAT32 and not windows and x.shape[1:-1] == lengths
    deep, down, across = (POINT, POINT, POINT, *(windows or ()))[-3:]
    planes, (out_planes, height, width) = x.shape[1] if x.ndim == 5 else 1, (1, *lengths)[-3:]
    if x.ndim == 5:
        x = matrix_of(queue, x).reshape(x.shape[0] * planes, *x.shape[2:])
    if weights.depth != x.shape[-1]:
        assert zero is not None
        x, across = _with_joined_taps(queue, x, zero, across, width), POINT
    x = with_dense_rows(queue, x)
    rows = x if quantizes else _rows(queue, x, zero, weights)
    result = out if as_matrix(queue, out) is not None else queue.empty(out.shape, out.dtype)
    residual = stage.residual
    if residual is not None:
        if overlaps_askew(result, residual):
            residual = copied(queue, residual, residual.dtype)
        residual = matrix_of(queue, residual)
    bias, gains = (
        None if vector is None else contiguous(queue, broadcast_to(vector, (columns,)), FLOAT32)
        for vector in (stage.bias, stage.gains)
    )
    call = IntegerLayerCall(
        image=rows,
        panels=weights.panels,
        out=matrix_of(queue, result),
        residual=residual,
        bias=bias,
        gains=gains,
        input_zero=zero,
        column_sums=weights.column_sums,
        offsets=weights.offsets,
        ones=weights.ones,
        balance=weights.balance,
        quantizes=quantizes,
        format=weights.format,
        saturates=weights.saturates,
        long_run_limit=weights.run_limits[0],
        short_run_limit=weights.run_limits[1],
        depth=weights.depth,
        block=weights.block,
        column_words=weights.column_words,
        planes=planes,
        out_planes=out_planes,
        height=height,
        width=width,
        deep=deep,
        down=down,
        across=across,
        activation=stage.activation,
        requantization=_requantization(stage.rounding, residual),
    )
    binder = module.winograd_layer if weights.is_transformed else module.layer
    launch_with_epilogue(queue, binder, call, result, stage.epilogue)
    if result is not out:
        copy(queue, out, result)


def linear(queue: Queue, x: Array, weights: IntegerWeights, out: Array, stage: OutputStage) -> None:
    """Quantize an `x` of floats, of any rank, and multiply it by the weights."""
    convolve(queue, x, None, weights, None, out, stage)
