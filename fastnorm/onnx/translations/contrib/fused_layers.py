"""What ONNX Runtime's optimizer makes of several standard operators. The rules fuse them again."""

from typing import Any

import numpy as np

from fastnorm import functional
from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.standard.norms import STASH_TYPES, trailing_axes
from fastnorm.onnx.translations.standard.windows import AUTO_PADS, ConvAttributes
from fastnorm.onnx.translations.table import Context, require, standard, translates, widened

# With the names of their parameters, in FusedConv's order.
_ACTIVATIONS = {
    **dict.fromkeys(["", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def plus(x: Any, bias: Any) -> Any:
    if bias is None:
        return x
    require(bias.shape == x.shape[-1:], f"the bias must have shape {x.shape[-1:]}, not {bias.shape}")
    return x + bias


translates("com.microsoft.Gelu")(lambda context, x: standard("Gelu", context, x))
translates("com.microsoft.BiasGelu")(lambda context, x, bias: standard("Gelu", context, plus(x, bias)))
translates("com.microsoft.FastGelu")(
    lambda context, x, bias=None: standard("Gelu", context, plus(x, bias), approximate="tanh")
)
translates("com.microsoft.QuickGelu")(
    lambda context, x, *, alpha=1.702: standard("Swish", context, x, alpha=alpha)
)


def _activated(context: Context, x: Tracer, name: str, parameters: dict[str, float]) -> Any:
    if name == "Clip":
        return x.clip(parameters.get("min"), parameters.get("max"))
    return standard(name, context, x, **parameters) if name else x


@translates(
    "com.microsoft.FusedConv", activation=_ACTIVATIONS, attributes=ConvAttributes._fields, auto_pad=AUTO_PADS
)
def _fused_conv(
    context: Context,
    x: Tracer,
    weight: Tracer,
    bias: Tracer | None = None,
    residual: Tracer | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **window: Any,
) -> Any:
    names, numbers = _ACTIVATIONS[activation], activation_params or []
    require(len(names) == len(numbers), f"{activation} takes {len(names)} activation_params")
    y = standard("Conv", context, x, weight, bias, **window)
    return _activated(context, y if residual is None else y + residual, activation, dict(zip(names, numbers)))


@translates(
    "com.microsoft.FusedGemm",
    attributes=[
        "alpha",
        "beta",
        "transA",
        "transB",
        "activation_alpha",
        "activation_beta",
        "activation_gamma",
    ],
    activation=_ACTIVATIONS.keys() - {"Clip"},
)
def _fused_gemm(context: Context, *inputs: Any, activation: str = "", **given: Any) -> Any:
    numbers = {name: given.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    parameters = {name: numbers[name] for name in _ACTIVATIONS[activation] if numbers[name] is not None}
    return _activated(context, standard("Gemm", context, *inputs, **given), activation, parameters)


def _factor(x: Any, transposes: int, rows_first: int) -> Any:
    x = np.moveaxis(x, 0, -2) if rows_first else x
    return x.mT if transposes and x.ndim > 1 else x


@translates("com.microsoft.TransposeMatMul")
@translates("com.microsoft.FusedMatMul")
def _fused_matmul(
    _: Context,
    a: Tracer,
    b: Tracer,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Any:
    product = _factor(a, transA, transBatchA) @ _factor(b, transB, transBatchB)
    return product if alpha == 1 else product * alpha


@translates("com.microsoft.MatMulIntegerToFloat", keeps_type=False)
def _integers_to_float(
    context: Context,
    a: Tracer,
    b: Tracer,
    a_scale: Tracer,
    b_scale: Tracer,
    a_zero: Tracer | None = None,
    b_zero: Tracer | None = None,
    bias: Tracer | None = None,
) -> Any:
    sums = standard("MatMulInteger", context, a, b, a_zero, b_zero)
    return plus(sums.astype(a_scale.dtype) * (a_scale * b_scale), bias)


@translates("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(
    context: Context,
    x: Tracer,
    b: Tracer,
    b_scale: Tracer,
    b_zero: Tracer | None = None,
    bias: Tracer | None = None,
) -> Any:
    a, a_scale, a_zero = standard("DynamicQuantizeLinear", context, x)
    return _integers_to_float(context, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _inverse_root(squares: Any, axes: Any, epsilon: float) -> Any:
    return (1 / np.sqrt(squares.mean(axes, keepdims=True) + epsilon)).astype(np.float32)


# It is in the standard's domain, though not in the standard.
@translates("SimplifiedLayerNormalization", keeps_type=False, stash_type=STASH_TYPES)
def _simplified_norm(
    context: Context, x: Tracer, scale: Tracer, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    y = standard("RMSNormalization", context, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if context.outputs == 1:
        return y
    return y, _inverse_root(np.square(widened(x)), trailing_axes(x, axis), epsilon)


def _skip_sum(x: Any, skip: Any, bias: Any) -> Any:
    """The bias goes first, so that the product before it takes it in."""
    total = plus(x, bias) + skip
    require(total.shape == x.shape, f"a skip of shape {skip.shape} does not fit shape {x.shape}")
    return total


# The statistics are worked out apart from the norm: files that want the sum leave them unnamed.
@translates("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    context: Context,
    x: Tracer,
    skip: Tracer,
    gamma: Tracer,
    beta: Tracer | None = None,
    bias: Tracer | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _skip_sum(x, skip, bias)
    y = functional.layer_norm(total, gamma, beta, eps=epsilon)
    if context.outputs == 1:
        return y
    mean = widened(total).mean(-1, keepdims=True)
    return y, mean.astype(np.float32), _inverse_root(np.square(total - mean), -1, epsilon), total


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    context: Context,
    x: Tracer,
    skip: Tracer,
    gamma: Tracer,
    bias: Tracer | None = None,
    *,
    epsilon: float = 1e-12,
) -> Any:
    total = _skip_sum(x, skip, bias)
    y = functional.rms_norm(total, gamma, eps=epsilon)
    if context.outputs == 1:
        return y
    mean = context.full((*x.shape[:-1], 1), np.zeros((), np.float32))
    return y, mean, _inverse_root(np.square(widened(total)), -1, epsilon), total
