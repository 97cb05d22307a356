"""ONNX dropped or changed these experimental operators by opset 10. Old files have them."""

from collections.abc import Sequence

import numpy as np

from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.arithmetic import mean
from fastnorm.onnx.translations.table import Context, standard, translates
from fastnorm.operators.base import Traced
from fastnorm.operators.formulas import softplus

EXPERIMENTAL = (
    "Affine",
    "Crop",
    "DynamicSlice",
    "ImageScaler",
    "MeanVarianceNormalization",
    "ParametricSoftplus",
    "Scale",
    "ScaledTanh",
    "ThresholdedRelu",
)

translates("Affine")(lambda _, x, *, alpha=1.0, beta=0.0: alpha * x + beta)
translates("DynamicSlice")(lambda context, *inputs: standard("Slice", context, *inputs))
translates("ParametricSoftplus")(lambda _, x, *, alpha, beta: alpha * softplus(beta * x))
translates("Scale")(lambda _, x, *, scale=1.0: scale * x)
translates("ScaledTanh")(lambda _, x, *, alpha=1.0, beta=1.0: alpha * np.tanh(beta * x))


def _check_images(x: Traced) -> None:
    require(x.ndim == 4, f"x must have 4 axes, not shape {x.shape}")


@translates("ImageScaler")
def _image_scaler(_: Context, x: Traced, *, bias: Sequence[float] = (), scale: float = 1.0) -> Traced:
    _check_images(x)
    if not bias:
        return x * scale
    require(len(bias) == x.shape[1], f"bias must have {x.shape[1]} values, not {len(bias)}")
    return x * scale + np.array(bias, np.float32).reshape(-1, 1, 1)


@translates("Crop")
def _crop(_: Context, x: Traced, *, border: Sequence[int], scale: Sequence[int] = ()) -> Traced:
    """`scale` is the height and the width of the result, if it does not reach to the borders."""
    _check_images(x)
    left, top, right, bottom = border
    height, width = scale or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    require(
        min(border) >= 0 and 0 <= height <= x.shape[2] - top and 0 <= width <= x.shape[3] - left,
        f"the crop does not lie within shape {x.shape}",
    )
    return x[:, :, top : top + height, left : left + width]


@translates("MeanVarianceNormalization", before=9)
def _mean_variance_normalization(
    context: Context, x: Traced, *, across_channels: int = 0, normalize_variance: int = 1
) -> Traced:
    axes = tuple(axis for axis in range(x.ndim) if across_channels or axis != 1)
    if normalize_variance:
        return standard("MeanVarianceNormalization", context, x, axes=axes)
    return x - mean(x, axes, True)
