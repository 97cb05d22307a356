"""Fourier transforms, and the frames of a signal. A last axis holds real and imaginary parts."""

from typing import Literal

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import Region, as_region
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import FftOptions, FrameOptions


def _complex(parts: np.ndarray) -> np.ndarray:
    return parts.view(f"c{2 * parts.itemsize}")[..., 0]


def _fft(options: FftOptions, x: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
    """This takes NumPy's transforms, since importing SciPy's takes longer than loading most models."""
    length, inverse, onesided = options
    out = np.empty((*x.shape[:-2], *spectrum_shape(options)), x.dtype) if out is None else out
    values, is_real = (x[..., 0], True) if x.shape[-1] == 1 else (_complex(np.ascontiguousarray(x)), False)
    # NumPy takes several rows at a time only if it need not pad them.
    if (missing := (length // 2 + 1 if inverse and onesided else length) - values.shape[-1]) > 0:
        values = np.pad(values, [*[(0, 0)] * (values.ndim - 1), (0, missing)])
    if inverse and onesided:
        np.fft.irfft(values + 0j if is_real else values, length, out=out[..., 0])
    elif inverse:
        np.fft.ifft(values, length, out=_complex(out))
    else:
        # Unless it divides by the length, NumPy computes in float64, which is several times slower.
        norm: Literal["forward"] | None = "forward" if x.dtype == FLOAT32 else None
        spectrum, half = _complex(out), length // 2 + 1
        if is_real:
            np.fft.rfft(values, length, norm=norm, out=spectrum[..., :half])
            np.conjugate(
                spectrum[..., 1 : 1 + spectrum.shape[-1] - half][..., ::-1], out=spectrum[..., half:]
            )
        else:
            np.fft.fft(values, length, norm=norm, out=spectrum)
        if norm:
            out *= length
    return out


def spectrum_shape(options: FftOptions) -> tuple[int, int]:
    length, inverse, onesided = options
    return (length, 2) if not onesided else (length, 1) if inverse else (length // 2 + 1, 2)


FFT = Operator[FftOptions](
    "fft",
    _fft,
    lambda options, x: like(x, shape=(*x.shape[:-2], *spectrum_shape(options))),
    casts=True,
    layout=Layout.C_ORDER,
)


def _queue_frames(options: FrameOptions, queue: Queue, x: Array, out: Array) -> None:
    whole = as_region(x)
    strides = whole.strides[0], options.step * whole.strides[1], *whole.strides[1:]
    copy(queue, out, Region(out.shape, whole.dtype, strides, whole.buffer, whole.offset, whole.advance))


FRAMES = Operator[FrameOptions](
    "frames",
    only_in_plans,
    lambda options, x: like(
        x, shape=(x.shape[0], (x.shape[1] - options.length) // options.step + 1, options.length, x.shape[2])
    ),
    job=_queue_frames,
    layout=Layout.C_ORDER,
)
