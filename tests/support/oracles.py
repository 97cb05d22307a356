"""The answers that fastnorm is held to, in plain float64 NumPy. No code is shared with the package.

Functions are named and called like the public ones, less `out`. Every result is float64.
"""

import math

import numpy as np
import scipy.sparse
from numpy.lib.array_utils import normalize_axis_tuple


def _wide(x):
    return np.asarray(x).astype(np.float64, copy=False)


def _pair(value):
    return (value, value) if np.ndim(value) == 0 else tuple(value)


def activate(x, activation=None, negative_slope=0.01):
    x = _wide(x)
    if activation is None:
        return x
    if activation == "relu":
        return np.where(x < 0, 0, x)
    if activation == "leaky_relu":
        return np.where(x < 0, x * negative_slope, x)
    if activation == "gelu":
        from scipy.special import ndtr

        gate = ndtr(x)
    else:
        small = np.exp(-np.abs(x))
        gate = np.where(x < 0, small, 1) / (1 + small)
    factor = {"sigmoid": 1, "silu": x, "gelu": x}[activation]
    return np.where(gate == 0, 0, factor) * gate


# Norms


def _mean(x, axes):
    """NumPy sums pairwise only along contiguous memory, so the axes are moved there first."""
    kept = [1 if axis in axes else length for axis, length in enumerate(x.shape)]
    rows = np.ascontiguousarray(np.moveaxis(x, axes, range(-len(axes), 0)))
    return rows.reshape(math.prod(kept), math.prod(x.shape[axis] for axis in axes)).mean(1).reshape(kept)


def _standardize(x, axes, eps, centred=True):
    """The normalized x, with the mean, variance and 1 / sqrt(var + eps) of each group.

    Each group is first scaled to about 1 by a power of two, so that its squares stay in range.
    """
    with np.errstate(all="ignore"):
        _, exponent = np.frexp(np.abs(x).max(axes, keepdims=True))
        scaled, mean = np.ldexp(x, -exponent), 0.0
        # The second round removes the rounding error of the first mean.
        for _ in range(2 if centred else 0):
            part = _mean(scaled, axes)
            scaled -= part
            mean = mean + part
        var = _mean(scaled * scaled, axes)
        spread = np.hypot(np.sqrt(var), np.ldexp(math.sqrt(eps), -exponent))
        scaled /= np.where(spread == 0, 1, spread)
        rstd = 1 / np.hypot(np.ldexp(np.sqrt(var), exponent), math.sqrt(eps))
        return scaled, np.ldexp(mean, exponent), np.ldexp(var, 2 * exponent), rstd


def _axes(axis, x):
    return tuple(sorted(normalize_axis_tuple(axis, np.ndim(x))))


def _others(axes, x):
    return tuple(axis for axis in range(np.ndim(x)) if axis not in axes)


def _along(parameter, axis, x, default=None):
    """Shape a parameter to broadcast along some axes of x."""
    if parameter is None:
        return default
    return np.expand_dims(_wide(parameter), _others(_axes(axis, x), x))


def _affine(x, weight, bias, axis, **options):
    return activate(x * _along(weight, axis, x, 1) + _along(bias, axis, x, 0), **options)


def _input_gradient(weighted, normalized, rstd, axes, centred=True):
    shift = _mean(weighted, axes) if centred else 0
    return rstd * (weighted - shift - normalized * _mean(weighted * normalized, axes))


def _parameter_gradients(grad, normalized, axis):
    others = _others(_axes(axis, grad), grad)
    return (grad * normalized).sum(others), grad.sum(others)


def _grouped(x, num_groups, channel_axis):
    """As (batch, group, everything else)."""
    return np.moveaxis(x, channel_axis, 1).reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)


def _ungrouped(groups, like, channel_axis):
    return np.moveaxis(groups.reshape(np.moveaxis(like, channel_axis, 1).shape), 1, channel_axis)


def channel_norm(x, mean, divisor, weight, bias, *, channel_axis=1, **options):
    x = (_wide(x) - _along(mean, channel_axis, x)) / _along(divisor, channel_axis, x)
    return _affine(x, weight, bias, channel_axis, **options)


def batch_norm(x, mean, var, weight=None, bias=None, *, eps=1e-5, **options):
    return channel_norm(x, mean, np.sqrt(_wide(var) + eps), weight, bias, **options)


def batch_norm_train(x, weight=None, bias=None, *, eps=1e-5, channel_axis=1, **options):
    normalized, mean, var, _ = _standardize(_wide(x), _others(_axes(channel_axis, x), x), eps)
    return _affine(normalized, weight, bias, channel_axis, **options), mean.ravel(), var.ravel()


def group_norm(x, num_groups, weight=None, bias=None, *, eps=1e-5, channel_axis=1, **options):
    x = _wide(x)
    normalized = _standardize(_grouped(x, num_groups, channel_axis), (2,), eps)[0]
    return _affine(_ungrouped(normalized, x, channel_axis), weight, bias, channel_axis, **options)


def instance_norm(x, weight=None, bias=None, *, channel_axis=1, **options):
    return group_norm(x, np.shape(x)[channel_axis], weight, bias, channel_axis=channel_axis, **options)


def layer_norm(x, weight=None, bias=None, *, axis=-1, eps=1e-5):
    return _affine(_standardize(_wide(x), _axes(axis, x), eps)[0], weight, bias, axis)


def rms_norm(x, weight=None, *, axis=-1, eps=1e-5):
    return _affine(_standardize(_wide(x), _axes(axis, x), eps, centred=False)[0], weight, None, axis)


def add_layer_norm(x, residual, weight=None, bias=None, **options):
    total = _wide(np.add(x, residual))  # rounded to the dtype of x, as it is without fusion
    return layer_norm(total, weight, bias, **options), total


def add_rms_norm(x, residual, weight=None, **options):
    total = _wide(np.add(x, residual))
    return rms_norm(total, weight, **options), total


def batch_norm_backward(grad, x, mean, var, weight=None, *, eps=1e-5, training=True, channel_axis=1):
    grad, x = _wide(grad), _wide(x)
    rstd = 1 / np.sqrt(_along(var, channel_axis, x) + eps)
    normalized = (x - _along(mean, channel_axis, x)) * rstd
    weighted = grad * _along(weight, channel_axis, x, 1)
    axes = _others(_axes(channel_axis, x), x)
    dx = _input_gradient(weighted, normalized, rstd, axes) if training else weighted * rstd
    return dx, *_parameter_gradients(grad, normalized, channel_axis)


def group_norm_backward(grad, x, num_groups, weight=None, *, eps=1e-5, channel_axis=1):
    grad, x = _wide(grad), _wide(x)
    normalized, _, _, rstd = _standardize(_grouped(x, num_groups, channel_axis), (2,), eps)
    weighted = _grouped(grad * _along(weight, channel_axis, x, 1), num_groups, channel_axis)
    dx = _ungrouped(_input_gradient(weighted, normalized, rstd, (2,)), x, channel_axis)
    return dx, *_parameter_gradients(grad, _ungrouped(normalized, x, channel_axis), channel_axis)


def instance_norm_backward(grad, x, weight=None, *, eps=1e-5, channel_axis=1):
    return group_norm_backward(grad, x, np.shape(x)[channel_axis], weight, eps=eps, channel_axis=channel_axis)


def _backward_over_axes(grad, x, weight, axis, eps, centred):
    grad, axes = _wide(grad), _axes(axis, x)
    normalized, _, _, rstd = _standardize(_wide(x), axes, eps, centred)
    dx = _input_gradient(grad * _along(weight, axes, x, 1), normalized, rstd, axes, centred)
    return dx, *_parameter_gradients(grad, normalized, axes)


def layer_norm_backward(grad, x, weight=None, *, axis=-1, eps=1e-5):
    return _backward_over_axes(grad, x, weight, axis, eps, centred=True)


def rms_norm_backward(grad, x, weight=None, *, axis=-1, eps=1e-5):
    return _backward_over_axes(grad, x, weight, axis, eps, centred=False)[:2]


# Images. Inside, the axes are (batch, row, pixel, channel).


def _pixels(x, channel_axis):
    return np.moveaxis(_wide(x), channel_axis, -1)


def _taps(padded, kernel, stride, dilation=(1, 1)):
    """For each place in a window, that place and what it reads for every output pixel."""
    height, width = (padded.shape[1 + i] - dilation[i] * (kernel[i] - 1) for i in range(2))
    for row, column in np.ndindex(*kernel):
        top, left = row * dilation[0], column * dilation[1]
        yield row, column, padded[:, top : top + height : stride[0], left : left + width : stride[1]]


def conv2d(
    x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1, algorithm="auto", channel_axis=1,
    residual=None, **options,
):  # fmt: skip
    x, weight, dilation = _pixels(x, channel_axis), _wide(weight), _pair(dilation)
    outputs, depth, *kernel = weight.shape
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, kernel)]
        margins = [(total // 2, total - total // 2) for total in totals]
    else:
        margins = [(margin, margin) for margin in _pair(0 if padding == "valid" else padding)]
    # [row][column][group][channel][output channel]
    filters = weight.reshape(groups, outputs // groups, depth, *kernel).transpose(3, 4, 0, 2, 1).copy()
    total = 0
    for row, column, tap in _taps(np.pad(x, [(0, 0), *margins, (0, 0)]), kernel, _pair(stride), dilation):
        total += tap.reshape(-1, groups, depth).transpose(1, 0, 2) @ filters[row, column]
    result = np.moveaxis(total.transpose(1, 0, 2).reshape(*tap.shape[:3], outputs), -1, channel_axis)
    if residual is not None:
        result = result + _wide(residual)
    return _affine(result, None, bias, channel_axis, **options)


def bilinear_sources(length, size, align_corners, scale=None):
    """For each of `size` positions: the source before it, the one after, and the second's weight."""
    position = np.arange(size, dtype=np.float64)
    if size == length:
        coordinate = position
    elif align_corners:
        coordinate = position * ((length - 1) / (size - 1) if size > 1 else 0)
    else:
        coordinate = np.maximum((position + 0.5) * (1 / scale if scale else length / size) - 0.5, 0)
    before = np.minimum(coordinate.astype(np.intp), length - 1)
    return before, np.minimum(before + 1, length - 1), coordinate - before


def _nearest_sources(length, size, scale, repeats):
    """PyTorch's rule, which is defined by float32 arithmetic."""
    if size in (length, 2 * length) and (repeats or not scale):
        return np.arange(size) * length // size
    step = np.float32(1 / scale) if scale else np.float32(length) / np.float32(size)
    return np.minimum((np.arange(size, dtype=np.float32) * step).astype(np.intp), length - 1)


def _filter_weights(mode, distance, antialias):
    if mode == "lanczos":
        return np.where(distance < 3, np.sinc(distance) * np.sinc(distance / 3), 0)
    if mode != "bicubic":
        return np.maximum(1 - distance, 0)
    a = -0.5 if antialias else -0.75
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _filtered(x, axis, size, mode, antialias, align_corners=False, scale=None):
    """One axis, as a product with the matrix of all weights."""
    length = x.shape[axis]
    if size == length and (antialias or not scale):
        return x
    step = (length - 1) / (size - 1) if size > 1 else 0
    step = step if align_corners else 1 / scale if scale else length / size
    offset = 0 if align_corners and not antialias else 0.5
    centres = (np.arange(size) + offset) * step - offset
    width = max(step, 1) if antialias else 1
    places = np.floor(centres).astype(int)[:, None] + np.arange(-int(3 * width) - 1, int(3 * width) + 2)
    weights = _filter_weights(mode, np.abs(places - centres[:, None]) / width, antialias)
    # Antialiasing drops what lies beyond the ends; otherwise they repeat.
    inside = places.clip(0, length - 1)
    weights *= (places == inside) | (not antialias)
    weights /= weights.sum(1, keepdims=True)
    rows, taps = weights.nonzero()
    matrix = scipy.sparse.csr_array((weights[rows, taps], (rows, inside[rows, taps])), (size, length))
    x = np.moveaxis(x, axis, 0)
    return np.moveaxis((matrix @ x.reshape(length, x.size // length)).reshape(size, *x.shape[1:]), 0, axis)


def resize(
    x, size=None, *, scale=None, mode="bilinear", align_corners=False, antialias=False, channel_axis=1
):
    x = _pixels(x, channel_axis)
    sizes, scales = (option if np.ndim(option) else [option] * (x.ndim - 2) for option in (size, scale))
    if size is None:
        sizes = [math.floor(length * factor) for length, factor in zip(x.shape[1:], scales)]
    is_deep = x.ndim > 3 and channel_axis != 1 and x.shape[-1] > 3
    repeats = is_deep or (x.ndim == 4 and sum(sizes) <= 128)
    for axis, (wanted, factor) in enumerate(zip(sizes, scales), 1):
        length = x.shape[axis]
        if mode == "nearest":
            x = x.take(_nearest_sources(length, wanted, factor, repeats), axis)
        elif antialias or mode == "bicubic":
            x = _filtered(x, axis, wanted, mode, antialias, align_corners, factor)
        else:
            before, after, fraction = bilinear_sources(length, wanted, align_corners, factor)
            fraction = _along(fraction, axis, x)
            x = x.take(before, axis) * (1 - fraction) + x.take(after, axis) * fraction
    return np.moveaxis(x, -1, channel_axis)


def resize_image(x, size, *, mode="bilinear", antialias=True):
    """Not rounded. Integers are clipped after each pass, and those come in Pillow's order."""
    lost_rows, lost_columns = np.subtract(x.shape[:2], size)
    y = x if x.dtype.kind == "u" else x.astype(np.float64)
    for axis in (0, 1) if lost_rows > max(0, 2 * lost_columns) else (1, 0):
        y = _filtered(y, axis, size[axis], mode, antialias)
        y = y.clip(0, np.iinfo(x.dtype).max) if x.dtype.kind == "u" else y
    return y


def _pool(combine, x, kernel_size, stride, padding, ceil_mode, border, beyond):
    """Combine each window, with `border` in the padding and `beyond` where ceil_mode reaches past that."""
    kernel, padding = _pair(kernel_size), _pair(padding)
    stride = kernel if stride is None else _pair(stride)
    overhangs = []
    for length, size, step, margin in zip(x.shape[1:3], kernel, stride, padding):
        room = length + 2 * margin - size
        last_start = -(-room // step) * step
        overhangs.append((0, last_start - room if ceil_mode and last_start < length + margin else 0))
    x = np.pad(x, [(0, 0), *((margin, margin) for margin in padding), (0, 0)], constant_values=border)
    x = np.pad(x, [(0, 0), *overhangs, (0, 0)], constant_values=beyond)
    total = beyond
    for _, _, tap in _taps(x, kernel, stride):
        total = combine(total, tap)
    return total


def max_pool2d(x, kernel_size, *, stride=None, padding=0, ceil_mode=False, channel_axis=1):
    largest = _pool(
        np.maximum, _pixels(x, channel_axis), kernel_size, stride, padding, ceil_mode, -np.inf, -np.inf
    )
    return np.moveaxis(largest, -1, channel_axis)


def avg_pool2d(
    x, kernel_size, *, stride=None, padding=0, ceil_mode=False, count_include_pad=True, channel_axis=1
):
    x, window = _pixels(x, channel_axis), (kernel_size, stride, padding, ceil_mode)
    counts = _pool(np.add, np.ones((1, *x.shape[1:3], 1)), *window, int(count_include_pad), 0)
    return np.moveaxis(_pool(np.add, x, *window, 0, 0) / counts, -1, channel_axis)


def log_softmax(x, axis):
    shifted = x.astype(float) - x.astype(float).max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def cross_entropy(x, target, weight, ignore_index=-100, reduction="mean", label_smoothing=0.0):
    log_p, classes = np.moveaxis(log_softmax(x, 1), 1, -1), x.shape[1]
    if target.dtype.kind == "f":
        shares, counts, divisor = np.moveaxis(target.astype(float), 1, -1), True, x.size // classes
    else:
        shares, counts = target[..., None] == np.arange(classes), target != ignore_index
        divisor = ((shares * weight).sum(-1) * counts).sum()
    each = -(log_p * weight * (shares * (1 - label_smoothing) + label_smoothing / classes)).sum(-1) * counts
    return each if reduction == "none" else each.sum() / (divisor if reduction == "mean" else 1)


def attention(q, k, v, mask=None, causal=False, scale=None):
    scores = q.astype(float) @ k.astype(float).mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(*scores.shape[-2:], dtype=bool), scores, -np.inf)
    sees = (scores > -np.inf).any(-1, keepdims=True)
    return (np.exp(log_softmax(np.where(sees, scores, 0), -1)) * sees) @ v.astype(float)


def sgd(p, grads, lr, momentum=0, dampening=0, weight_decay=0, nesterov=False, maximize=False):
    p, velocity = p.astype(float), None
    for grad in grads:
        slope = grad.astype(float) * (-1 if maximize else 1) + weight_decay * p
        velocity = (
            slope if velocity is None or not momentum else momentum * velocity + (1 - dampening) * slope
        )
        p = p - lr * (slope + momentum * velocity if nesterov else velocity)
    return p


def adam(
    p, grads, lr, decoupled, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, amsgrad=False, maximize=False
):
    p, mean, square, peak = p.astype(float), 0, 0, 0
    for step, grad in enumerate(grads, 1):
        slope = grad.astype(float) * (-1 if maximize else 1) + (0 if decoupled else weight_decay * p)
        mean, square = betas[0] * mean + (1 - betas[0]) * slope, betas[1] * square + (1 - betas[1]) * slope**2
        peak = np.maximum(peak, square) if amsgrad else square
        p = p * (1 - lr * weight_decay) if decoupled else p
        p = p - lr * mean / (1 - betas[0] ** step) / (np.sqrt(peak / (1 - betas[1] ** step)) + eps)
    return p
