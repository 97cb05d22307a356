"""These are the normalization operators."""

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from onnx import TensorProto

from fastnorm import functional
from fastnorm.graph.translating import require
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.translations.table import Context, standard, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators import norms
from fastnorm.operators.base import Traced
from fastnorm.operators.options import NormOptions

# Old exporters wrote the undefined type.
STASH_TYPES = (
    TensorProto.UNDEFINED,
    TensorProto.FLOAT,
    TensorProto.FLOAT16,
    TensorProto.DOUBLE,
    TensorProto.BFLOAT16,
)


def _stashed(x: Traced, stash_type: int) -> Traced:
    """The kernels take statistics in float32 or better, which is enough for every type but double."""
    return x.astype(np.float64, copy=False) if stash_type == TensorProto.DOUBLE else x


def _written_out(
    x: Traced, scale: Traced, bias: Traced, statistics: tuple[Traced, Traced] | None, epsilon: float
) -> tuple[Traced, Traced, Traced]:
    """Compute the batch norms that the kernels and PyTorch refuse: no epsilon, or one value in a channel."""

    def by_channel(vector: Traced) -> Traced:
        require(
            vector.shape == x.shape[1:2], f"each parameter must have shape {x.shape[1:2]}, not {vector.shape}"
        )
        return widened(vector).reshape(vector.shape + (1,) * (x.ndim - 2))

    x, axes = widened(x), (0, *range(2, x.ndim))
    mean, var = statistics or (x.mean(axes), x.var(axes))
    gain = by_channel(scale) / np.sqrt(by_channel(var) + epsilon)
    return (x - by_channel(mean)) * gain + by_channel(bias), mean, var


@translates("BatchNormalization", outputs=3)
def _batch_norm(
    context: Context,
    x: Traced,
    scale: Traced,
    bias: Traced,
    mean: Traced,
    var: Traced,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Traced | tuple[Traced, ...]:
    require(training_mode or context.outputs == 1, "it has statistics as outputs only with training_mode=1")
    require(x.ndim, "x must have at least one axis")
    # A vector is a batch with one channel.
    batch = x[:, None] if x.ndim == 1 else x
    if epsilon <= 0 or (training_mode and batch.size <= batch.shape[1]):
        y, *measured = _written_out(batch, scale, bias, None if training_mode else (mean, var), epsilon)
    elif training_mode:
        y, *measured = functional.batch_norm_train(batch, scale, bias, eps=epsilon)
    else:
        y = functional.batch_norm(batch, mean, var, scale, bias, eps=epsilon)
    y = y[:, 0] if x.ndim == 1 else y
    if not training_mode:
        return y
    running = functional.update_running_stats(mean, var, *measured, momentum=1 - momentum)
    return y, *(statistic.astype(mean.dtype) for statistic in running)


@translates("InstanceNormalization")
def _instance_norm(_: Context, x: Traced, scale: Traced, bias: Traced, *, epsilon: float = 1e-5) -> Traced:
    return functional.instance_norm(x, scale, bias, eps=epsilon) if x.size else x


@translates("GroupNormalization", stash_type=STASH_TYPES)
def _group_norm(
    context: Context,
    x: Traced,
    scale: Traced,
    bias: Traced,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Traced:
    if context.opset < 21:
        scale, bias = (np.repeat(vector, x.shape[1] // num_groups) for vector in (scale, bias))
    return (
        functional.group_norm(_stashed(x, stash_type), num_groups, scale, bias, eps=epsilon) if x.size else x
    )


@translates("LRN")
def _local_response_norm(
    context: Context, x: Traced, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Traced:
    require(x.ndim >= 2, f"x must have at least 2 axes, not shape {x.shape}")
    if not x.size:
        return x
    window = {"kernel_shape": [size, 1], "pads": [(size - 1) // 2, 0, size // 2, 0], "count_include_pad": 1}
    squares = (x * x).reshape(x.shape[0], 1, x.shape[1], -1)
    base = bias + alpha * standard("AveragePool", context, squares, **window).reshape(x.shape)
    # Nearly every model has this power, and two roots are quicker.
    return x / (np.sqrt(base * np.sqrt(base)) if beta == 0.75 else base**beta)


def trailing_axes(x: Traced, axis: int) -> tuple[int, ...] | int:
    first = normalize_axis_index(axis, x.ndim)
    return -1 if first == x.ndim - 1 else tuple(range(first, x.ndim))


# A scale may be broadcast in any way, so it is multiplied in, and fused by the rules where it fits.
@translates("LayerNormalization", keeps_type=False, stash_type=STASH_TYPES)
def _layer_norm(
    context: Context,
    x: Traced,
    scale: Traced,
    bias: Traced | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Traced, ...]:
    options = NormOptions(epsilon, axis=trailing_axes(x, axis), statistics=context.outputs != 1)
    x, statistics = _stashed(x, stash_type), []
    if context.outputs == 1:
        y = apply(norms.LAYER_NORM, x, None, None, options=options)
    else:
        y, mean, var = apply(norms.LAYER_NORM, x, None, None, options=options)
        shape = mean.shape + (1,) * (x.ndim - mean.ndim)
        dtype = element_type(stash_type or TensorProto.FLOAT)
        statistics = [
            statistic.reshape(shape).astype(dtype) for statistic in (mean, 1 / np.sqrt(var + epsilon))
        ]
    # In ONNX Runtime's form from before opset 17, x may have another type than the scale and the result.
    y = y.astype(scale.dtype, copy=False) * scale
    return y if bias is None else y + bias, *statistics


@translates("RMSNormalization", keeps_type=False, stash_type=STASH_TYPES)
def _rms_norm(
    _: Context, x: Traced, scale: Traced, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Traced:
    y = functional.rms_norm(_stashed(x, stash_type), axis=trailing_axes(x, axis), eps=epsilon)
    return y.astype(scale.dtype) * scale
