"""Filters of bytes for the exact Winograd convolution of blas/integers/winograd.pxd."""

import math

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, Shape
from fastnorm.arrays.lengths import nominal
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW
from fastnorm.executor.signatures.base import Window
from fastnorm.launch.elementwise.copies import dense
from fastnorm.launch.matmul.integer_weights import IntegerWeights, in_pairs
from fastnorm.launch.matmul.packing import lasting_panels, packed_filters

# With fewer channels the transforms cost what they save. With more than 917, a sum could overflow.
_FEWEST_CHANNELS, _MOST_CHANNELS = 32, 512
# The transformed filters take 3.6 times the memory, and fewer pixels would wait for them.
_MOST_FILTERS, _FEWEST_PIXELS = 1 << 16, 144
_INT16 = np.dtype(np.int16)


def pays(windows: tuple[Window, ...], channels: int, outputs: int, shape: Shape) -> bool:
    """`shape` is the input's. A true dot product of bytes is quicker."""
    module = kernels.integers[FLOAT32]
    return (
        (module.byte_dot_saturates or not module.has_byte_dot)
        and [window[:3] for window in windows] == [(3, 1, 1)] * 2
        and _FEWEST_CHANNELS <= channels <= _MOST_CHANNELS
        and channels * outputs <= _MOST_FILTERS
        and outputs % kernels.products[FLOAT32].panel == 0
        and math.prod(map(nominal, shape[2:])) >= _FEWEST_PIXELS
    )


def _transform(taps: np.ndarray, points: np.ndarray) -> None:
    """Write twice the transform along the first axis."""
    np.add(taps[0], taps[0], out=points[0])
    np.add(taps[0], taps[2], out=points[2])
    np.add(points[2], taps[1], out=points[1])
    points[2] -= taps[1]
    np.add(taps[2], taps[2], out=points[3])


def transformed(weight: np.ndarray, zero: np.ndarray) -> IntegerWeights:
    """Pack bytes with the axes (output, channel, row, column), and what stands for zero in each output's."""
    module, (outputs, channels) = kernels.integers[FLOAT32], weight.shape[:2]
    terms = weight.astype(_INT16) - zero.reshape(-1, 1, 1, 1) if zero.any() else weight
    # Channels are counted from 1, so that the padding is 0.
    order, panel = in_pairs(np.arange(1, channels + 1)).ravel(), kernels.products[FLOAT32].panel
    terms = np.ascontiguousarray(terms).take(order - 1, 1, mode="wrap")
    terms[:, order == 0] = 0
    words = dense(NOW, terms.transpose(0, 2, 3, 1), terms.dtype, (0, 1, 2, 3)).astype(_INT16, copy=False)
    # In panels, each tap is one long run.
    packed = np.asarray(packed_filters(NOW, words.reshape(outputs, -1).view(FLOAT32)))
    taps, size = packed.view(_INT16).reshape(outputs // panel, 3, 3, -1), 16 * len(order) // 2
    panels, rows = lasting_panels(outputs, size, FLOAT32), NOW.empty((4, len(taps), *taps.shape[2:]), _INT16)
    _transform(taps.swapaxes(0, 1), rows)
    points = panels.view(_INT16).reshape(len(taps), 4, 4, -1)
    _transform(rows.transpose(2, 1, 0, 3), points.transpose(2, 0, 1, 3))
    block = module.block_of_terms(channels)
    return IntegerWeights(module, module.PAIRS, panels, channels, block, size, is_transformed=True)
