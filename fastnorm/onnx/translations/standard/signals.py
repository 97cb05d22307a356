"""These are Fourier transforms, windows and the mel scale. A last axis holds real and imaginary parts."""

import math
from typing import cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import is_free, same
from fastnorm.graph.translating import require
from fastnorm.onnx.element_types import element_type, is_known_type
from fastnorm.onnx.translations.table import Context, constant_beside, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import FftOptions, FrameOptions
from fastnorm.operators.products import EXACT_MATMUL
from fastnorm.operators.signals import FFT, FRAMES, spectrum_shape

# Up to this length, a matrix product is quicker than an FFT.
_LONGEST_PRODUCT = 128


def _transformed(
    x: Traced, length: int, inverse: bool, onesided: bool, window: Traced | None = None
) -> Traced:
    """Transform along the axis before the last, which is cut or padded to the length."""
    (*batch, given, parts), options = x.shape, FftOptions(length, inverse, onesided)
    require(is_float(x.dtype), f"the signal must be of floats, not {x.dtype}")
    require(same(parts, 1) or same(parts, 2), f"the last axis must have length 1 or 2, not {parts}")
    require(length > 0 and given > 0, "the signal and the transform must not be empty")
    require(inverse or not onesided or same(parts, 1), "a complex signal has no one-sided transform")
    if is_free(length, given) or max(length, given) > _LONGEST_PRODUCT:
        return apply(FFT, x if window is None else x * window[:, None], options=options)
    count = given * int(parts)
    matrix = constant_beside(x, FFT.run(options, np.eye(count).reshape(count, given, -1)).astype(x.dtype))
    matrix = matrix.reshape(given, -1) if window is None else matrix.reshape(given, -1) * window[:, None]
    product = apply(EXACT_MATMUL, x.reshape(math.prod(batch), count), matrix.reshape(count, -1))
    return product.reshape(*batch, *spectrum_shape(options))


@translates("DFT")
def _dft(
    context: Context,
    x: Traced,
    length: Traced | None = None,
    given_axis: Traced | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
) -> Traced:
    if context.opset >= 20:
        axis = -2 if given_axis is None else int(given_axis.item())
    axis = normalize_axis_index(axis, x.ndim)
    require(axis < x.ndim - 1, "the last axis holds the parts of a number, and cannot be transformed")
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    lines = np.moveaxis(widened(x), axis, -2)
    found = _transformed(lines, usual if length is None else length.item(), bool(inverse), bool(onesided))
    return np.moveaxis(found, -2, axis)


@translates("STFT")
def _stft(
    _: Context,
    x: Traced,
    frame_step: Traced,
    window: Traced | None = None,
    frame_length: Traced | None = None,
    *,
    onesided: int = 1,
) -> Traced:
    # PyTorch exports a real signal without its last axis.
    x = widened(x[..., None] if x.ndim == 2 else x)
    require(x.ndim == 3, f"the signal must have 3 axes, not shape {x.shape}")
    step = frame_step.item()
    length = (
        frame_length.item() if frame_length is not None else x.shape[1] if window is None else window.size
    )
    require(step > 0 and 0 < length <= x.shape[1], f"frames of {length}, {step} apart, do not fit {x.shape}")
    if window is not None:
        require(window.ndim == 1 and same(window.size, length), f"the window must have shape ({length},)")
        window = window.astype(x.dtype, copy=False)
    frames = apply(FRAMES, x, options=FrameOptions(length, min(step, x.shape[1])))
    return _transformed(frames, length, False, bool(onesided), window)


def _window(context: Context, size: Traced, periodic: int, code: int, *weights: float) -> Traced:
    count = size.item()
    require(count >= 0, f"the size must not be negative, and is {count}")
    angles = context.arange(count) * (2 * np.pi) / context.number(count if periodic else count - 1)
    terms = (weight * np.cos(order * angles) for order, weight in enumerate(weights))
    return cast(Traced, sum(terms)).astype(element_type(code))


@translates("HannWindow", keeps_type=False, output_datatype=is_known_type)
def _hann(context: Context, size: Traced, *, periodic: int = 1, output_datatype: int = 1) -> Traced:
    return _window(context, size, periodic, output_datatype, 0.5, -0.5)


@translates("BlackmanWindow", keeps_type=False, output_datatype=is_known_type)
def _blackman(context: Context, size: Traced, *, periodic: int = 1, output_datatype: int = 1) -> Traced:
    return _window(context, size, periodic, output_datatype, 0.42, -0.5, 0.08)


@translates("HammingWindow", keeps_type=False, output_datatype=is_known_type)
def _hamming(
    context: Context,
    size: Traced,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    periodic: int = 1,
    output_datatype: int = 1,
) -> Traced:
    alpha, beta = (alpha, beta) if context.opset >= 29 else (25 / 46, 21 / 46)
    return _window(context, size, periodic, output_datatype, alpha, -beta)


@translates("MelWeightMatrix", keeps_type=False, output_datatype=is_known_type)
def _mel_weights(
    context: Context,
    bands: Traced,
    length: Traced,
    rate: Traced,
    low: Traced,
    high: Traced,
    *,
    output_datatype: int = 1,
) -> Traced:
    count, points = bands.item(), length.item()
    require(count >= 0 and points >= 0, "the number of bands and the length must not be negative")
    rate, low, high = (scalar.reshape(()).astype(float) for scalar in (rate, low, high))
    first, last = np.log1p(low / 700), np.log1p(high / 700)
    hertz = 700 * np.expm1(context.arange(count + 2) * ((last - first) / context.number(count + 2)) + first)
    edges, bins = (
        np.floor(context.number(points + 1) * hertz / rate),
        context.arange(points // 2 + 1)[:, None],
    )
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(element_type(output_datatype))
