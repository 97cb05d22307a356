"""The five normalization operators."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.onnx._table import Context, require, translates
from fastnorm.operators import functions, norms
from fastnorm.operators.operand import apply

# The kernels take statistics in float32 or better.
_STASH_TYPES = (1,)


@translates("BatchNormalization", outputs=3)
def _batch_norm(
    context: Context,
    x: Any,
    scale: Any,
    bias: Any,
    mean: Any,
    var: Any,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Any:
    if not training_mode:
        require(context.outputs == 1, "it has statistics as outputs only with training_mode=1")
        return functions.batch_norm(x, mean, var, scale, bias, eps=epsilon)
    y, *measured = functions.batch_norm_train(x, scale, bias, eps=epsilon)
    running = functions.update_running_stats(mean, var, *measured, momentum=1 - momentum)
    return y, *(one.astype(mean.dtype) for one in running)


@translates("InstanceNormalization")
def _instance_norm(_: Context, x: Any, scale: Any, bias: Any, *, epsilon: float = 1e-5) -> Any:
    return functions.instance_norm(x, scale, bias, eps=epsilon)


@translates("GroupNormalization", stash_type=_STASH_TYPES)
def _group_norm(
    context: Context,
    x: Any,
    scale: Any,
    bias: Any,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    if context.opset < 21:
        scale, bias = (np.repeat(one, x.shape[1] // num_groups) for one in (scale, bias))
    return functions.group_norm(x, num_groups, scale, bias, eps=epsilon)


def _trailing_axes(x: Any, axis: int) -> tuple[int, ...] | int:
    first = normalize_axis_index(axis, x.ndim)
    return -1 if first == x.ndim - 1 else tuple(range(first, x.ndim))


# A scale may be broadcast in any way, so it is multiplied in, and fused by the rules where it fits.
@translates("LayerNormalization", stash_type=_STASH_TYPES)
def _layer_norm(
    context: Context,
    x: Any,
    scale: Any,
    bias: Any = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    options = {"axis": _trailing_axes(x, axis), "eps": epsilon}
    statistics = []
    if context.outputs == 1:
        y = apply(norms.LAYER_NORM, x, None, None, **options)
    else:
        y, mean, var = apply(norms.LAYER_NORM, x, None, None, **options, statistics=True)
        shape = mean.shape + (1,) * (x.ndim - mean.ndim)
        statistics = [one.reshape(shape).astype(np.float32) for one in (mean, 1 / np.sqrt(var + epsilon))]
    return y * scale if bias is None else y * scale + bias, *statistics


@translates("RMSNormalization", keeps_type=False, stash_type=_STASH_TYPES)
def _rms_norm(
    _: Context, x: Any, scale: Any, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    return functions.rms_norm(x, axis=_trailing_axes(x, axis), eps=epsilon).astype(scale.dtype) * scale
