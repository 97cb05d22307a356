"""Fourier transforms, and the frames of a signal. A last axis holds real and imaginary parts."""

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.region import Region, as_region
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import FftOptions, FrameOptions


def _fft(options: FftOptions, x: np.ndarray) -> np.ndarray:
    length, inverse, onesided = options
    # x is flattened, since SciPy refuses a stride of half a complex number, even on an axis of length 1.
    values = x[..., 0] if x.shape[-1] == 1 else x.ravel().view(f"c{2 * x.itemsize}").reshape(x.shape[:-1])
    transform = getattr(_imports.load("scipy.fft"), "i" * inverse + "r" * onesided + "fft")
    return np.ascontiguousarray(transform(values, length))[..., None].view(x.dtype)


def spectrum_shape(options: FftOptions) -> tuple[int, int]:
    length, inverse, onesided = options
    return (length, 2) if not onesided else (length, 1) if inverse else (length // 2 + 1, 2)


FFT = Operator[FftOptions](
    "fft",
    _fft,
    lambda options, x: like(x, shape=(*x.shape[:-2], *spectrum_shape(options))),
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
