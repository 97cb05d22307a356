"""Convolution and pooling with any number of spatial axes, in plain float64. The channels are axis 1."""

import numpy as np


def _taps(padded, sizes, strides, dilations):
    """Each place in a window, and its values in all windows."""
    for place in np.ndindex(*sizes):
        axes = zip(place, sizes, strides, dilations, padded.shape[2:])
        key = (slice(at * gap, n - (size - 1 - at) * gap, step) for at, size, step, gap, n in axes)
        yield place, padded[(..., *key)]


def _with_bias(sums, bias):
    return sums if bias is None else sums + np.reshape(bias, (-1, *[1] * (sums.ndim - 2))).astype(float)


def conv(x, weight, bias, stride, padding, dilation, groups):
    padded = np.pad(x.astype(float), [(0, 0), (0, 0), *((pad, pad) for pad in padding)])
    filters, sums = weight.astype(float).reshape(groups, -1, *weight.shape[1:]), 0
    for place, tap in _taps(padded, weight.shape[2:], stride, dilation):
        sums += filters[(..., *place)] @ tap.reshape(len(x), groups, weight.shape[1], -1)
    return _with_bias(sums.reshape(len(x), len(weight), *tap.shape[2:]), bias)


def conv_transpose(x, weight, bias, stride, padding, dilation, groups, output_padding):
    sizes, filters = weight.shape[2:], weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    full = [
        (n - 1) * step + (size - 1) * gap + 1
        for n, step, size, gap in zip(x.shape[2:], stride, sizes, dilation)
    ]
    sums = np.zeros((len(x), groups * weight.shape[1], *full))
    rows = x.astype(float).reshape(len(x), groups, filters.shape[1], -1)
    for place, tap in _taps(sums, sizes, stride, dilation):
        tap += (filters[(..., *place)].mT @ rows).reshape(tap.shape)
    sums = np.pad(sums, [(0, 0), (0, 0), *((0, pad) for pad in output_padding)])
    return _with_bias(sums[(..., *(slice(pad, n - pad) for pad, n in zip(padding, sums.shape[2:])))], bias)


def _pool(combine, x, kernel_size, stride, padding, ceil_mode, border, beyond):
    """With `border` in the padding, and `beyond` where ceil_mode reaches past that."""
    overhangs = []
    for length, size, step, margin in zip(x.shape[2:], kernel_size, stride, padding):
        room = length + 2 * margin - size
        last_start = -(-room // step) * step
        overhangs.append((0, last_start - room if ceil_mode and last_start < length + margin else 0))
    x = np.pad(x.astype(float), [(0, 0), (0, 0), *((pad, pad) for pad in padding)], constant_values=border)
    x = np.pad(x, [(0, 0), (0, 0), *overhangs], constant_values=beyond)
    return combine.reduce([tap for _, tap in _taps(x, kernel_size, stride, [1] * len(stride))])


def max_pool(x, **window):
    return _pool(np.maximum, x, **window, border=-np.inf, beyond=-np.inf)


def avg_pool(x, count_include_pad, **window):
    counts = _pool(np.add, np.ones((1, 1, *x.shape[2:])), **window, border=int(count_include_pad), beyond=0)
    return _pool(np.add, x, **window, border=0, beyond=0) / counts
