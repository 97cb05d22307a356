"""ONNX Runtime's fused operators are split into standard ones here, and the graph rules fuse them again."""

import numpy as np

from fastnorm import functional
from fastnorm.graph.translating import as_traced, as_tracer, require
from fastnorm.onnx.ir import Attribute
from fastnorm.onnx.translations.standard.norms import STASH_TYPES, trailing_axes
from fastnorm.onnx.translations.standard.windows import AUTO_PADS, ConvAttributes
from fastnorm.onnx.translations.table import Context, standard, translates, widened
from fastnorm.operators.base import Traced

# Each activation maps to the names of its parameters, in FusedConv's order.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["", "Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"], ()),
    **dict.fromkeys(["LeakyRelu", "Elu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ScaledTanh", "ParametricSoftplus"], ("alpha", "beta")),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


def plus(x: Traced, bias: Traced | None) -> Traced:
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


def _activated(context: Context, x: Traced, name: str, parameters: dict[str, float]) -> Traced:
    if name == "Clip":
        return as_traced(as_tracer(x).clip(parameters.get("min"), parameters.get("max")))
    return standard(name, context, x, **parameters) if name else x


@translates(
    "com.microsoft.FusedConv", activation=_ACTIVATIONS, attributes=ConvAttributes._fields, auto_pad=AUTO_PADS
)
def _fused_conv(
    context: Context,
    x: Traced,
    weight: Traced,
    bias: Traced | None = None,
    residual: Traced | None = None,
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **window: Attribute,
) -> Traced:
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
def _fused_gemm(context: Context, *inputs: Traced, activation: str = "", **attributes: float) -> Traced:
    numbers = {name: attributes.pop(f"activation_{name}", None) for name in ("alpha", "beta", "gamma")}
    parameters = {name: value for name in _ACTIVATIONS[activation] if (value := numbers[name]) is not None}
    return _activated(context, standard("Gemm", context, *inputs, **attributes), activation, parameters)


def _factor(x: Traced, transposes: int, rows_first: int) -> Traced:
    x = np.moveaxis(x, 0, -2) if rows_first else x
    return x.mT if transposes and x.ndim > 1 else x


@translates("com.microsoft.TransposeMatMul")
@translates("com.microsoft.FusedMatMul")
def _fused_matmul(
    _: Context,
    a: Traced,
    b: Traced,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Traced:
    product = _factor(a, transA, transBatchA) @ _factor(b, transB, transBatchB)
    return product if alpha == 1 else product * alpha


@translates("com.microsoft.MatMulIntegerToFloat", keeps_type=False)
def _integers_to_float(
    context: Context,
    a: Traced,
    b: Traced,
    a_scale: Traced,
    b_scale: Traced,
    a_zero: Traced | None = None,
    b_zero: Traced | None = None,
    bias: Traced | None = None,
) -> Traced:
    sums = standard("MatMulInteger", context, a, b, a_zero, b_zero)
    return plus(sums.astype(a_scale.dtype) * (a_scale * b_scale), bias)


@translates("com.microsoft.DynamicQuantizeMatMul")
def _dynamic_matmul(
    context: Context,
    x: Traced,
    b: Traced,
    b_scale: Traced,
    b_zero: Traced | None = None,
    bias: Traced | None = None,
) -> Traced:
    a, a_scale, a_zero = standard("DynamicQuantizeLinear", context, x)
    return _integers_to_float(context, a, b, a_scale, b_scale, a_zero, b_zero, bias)


def _inverse_root(squares: Traced, axes: int | tuple[int, ...], epsilon: float) -> Traced:
    return (1 / np.sqrt(squares.mean(axes, keepdims=True) + epsilon)).astype(np.float32)


# This operator is in the standard's domain, though not in the standard.
@translates("SimplifiedLayerNormalization", keeps_type=False, stash_type=STASH_TYPES)
def _simplified_norm(
    context: Context, x: Traced, scale: Traced, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Traced | tuple[Traced, ...]:
    y = standard("RMSNormalization", context, x, scale, axis=axis, epsilon=epsilon, stash_type=stash_type)
    if context.outputs == 1:
        return y
    return y, _inverse_root(np.square(widened(x)), trailing_axes(x, axis), epsilon)


def _skip_sum(x: Traced, skip: Traced, bias: Traced | None) -> Traced:
    """The bias is added first, so that it fuses into the product before it."""
    total = plus(x, bias) + skip
    require(total.shape == x.shape, f"a skip of shape {skip.shape} does not fit shape {x.shape}")
    return total


# The statistics are worked out apart from the norm: files that want the sum leave them unnamed.
@translates("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    context: Context,
    x: Traced,
    skip: Traced,
    gamma: Traced,
    beta: Traced | None = None,
    bias: Traced | None = None,
    *,
    epsilon: float = 1e-12,
) -> Traced | tuple[Traced, ...]:
    total = _skip_sum(x, skip, bias)
    y = functional.layer_norm(total, gamma, beta, eps=epsilon)
    if context.outputs == 1:
        return y
    mean = widened(total).mean(-1, keepdims=True)
    return y, mean.astype(np.float32), _inverse_root(np.square(total - mean), -1, epsilon), total


@translates("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_simplified_norm(
    context: Context,
    x: Traced,
    skip: Traced,
    gamma: Traced,
    bias: Traced | None = None,
    *,
    epsilon: float = 1e-12,
) -> Traced | tuple[Traced, ...]:
    total = _skip_sum(x, skip, bias)
    y = functional.rms_norm(total, gamma, eps=epsilon)
    if context.outputs == 1:
        return y
    mean = context.zeros((*x.shape[:-1], 1), np.float32)
    return y, mean, _inverse_root(np.square(widened(total)), -1, epsilon), total
