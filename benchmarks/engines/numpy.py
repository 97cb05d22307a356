"""What a user would write in plain float32 NumPy. It is shown, but is no peer."""

from collections.abc import Callable, Iterator
from functools import partial, reduce

import numpy as np

from ..model import Job, Runner
from . import EPS

VERSION = {"NumPy": np.__version__}

Array = np.ndarray
ACTIVATIONS = {"relu": lambda x: np.maximum(x, 0, out=x)}


def _taps(
    x: Array, kernel: int, stride: int, padding: int, dilation: int = 1, fill: float = 0
) -> list[Array]:
    """For each position in the window, the view of the padded image that it sees."""
    x = np.pad(x, [(0, 0)] * 2 + [(padding, padding)] * 2, constant_values=fill) if padding else x
    height, width = (size - (kernel - 1) * dilation for size in x.shape[2:])
    offsets = range(0, kernel * dilation, dilation)
    return [x[..., i : i + height : stride, j : j + width : stride] for i in offsets for j in offsets]


def _channels(*vectors: Array) -> list[Array]:
    return [vector[:, None, None] for vector in vectors]


def _standardize(x: Array, axis: int | tuple[int, ...]) -> Array:
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + EPS)


def conv2d(x: Array, weight: Array, bias: Array, groups: int, **window: int) -> Array:
    unfolded = np.stack(_taps(x, weight.shape[-1], **window), axis=2)
    fan_in = weight[0].size
    y = weight.reshape(groups, -1, fan_in) @ unfolded.reshape(len(x), groups, fan_in, -1)
    return y.reshape(len(x), -1, *unfolded.shape[3:]) + bias[:, None, None]


def resize(x: Array, size: tuple[int, int], align_corners: bool) -> Array:
    for axis, new in zip((2, 3), size):
        old, index = x.shape[axis], np.arange(new)
        at = (
            index * (old - 1) / (new - 1) if align_corners else np.maximum((index + 0.5) * old / new - 0.5, 0)
        )
        low = at.astype(np.intp)
        share = (at - low).astype(x.dtype).reshape(-1, *[1] * (3 - axis))
        x = x.take(low, axis) * (1 - share) + x.take(low + 1, axis, mode="clip") * share
    return x


def max_pool2d(x: Array, kernel_size: int, **window: int) -> Array:
    return reduce(np.maximum, _taps(x, kernel_size, **window, fill=-np.inf))


def avg_pool2d(x: Array, kernel_size: int, **window: int) -> Array:
    return reduce(np.add, _taps(x, kernel_size, **window)) / kernel_size**2


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return _standardize(x, -1) * weight + bias


def rms_norm(x: Array, weight: Array) -> Array:
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPS) * weight


def group_norm(x: Array, weight: Array, bias: Array, num_groups: int) -> Array:
    weight, bias = _channels(weight, bias)
    return _standardize(x.reshape(len(x), num_groups, -1), -1).reshape(x.shape) * weight + bias


def batch_norm(x: Array, mean: Array, var: Array, weight: Array, bias: Array, activation: str) -> Array:
    mean, var, weight, bias = _channels(mean, var, weight, bias)
    return ACTIVATIONS[activation]((x - mean) / np.sqrt(var + EPS) * weight + bias)


def batch_norm_train(x: Array, weight: Array, bias: Array) -> tuple[Array, None, None]:
    weight, bias = _channels(weight, bias)
    return _standardize(x, (0, 2, 3)) * weight + bias, None, None


def channel_norm(x: Array, mean: Array, divisor: Array, weight: Array, bias: Array, activation: str) -> Array:
    """In place, as its suite is."""
    for step, vector in zip(
        (np.subtract, np.divide, np.multiply, np.add), _channels(mean, divisor, weight, bias)
    ):
        step(x, vector, out=x)
    return ACTIVATIONS[activation](x)


def _runners(function: Callable[..., object], job: Job) -> Iterator[Runner]:
    yield Runner(partial(function, **job.arrays, **job.options))


OPS = {
    function.__name__: partial(_runners, function)
    for function in (
        *(conv2d, resize, max_pool2d, avg_pool2d),
        *(layer_norm, rms_norm, group_norm, batch_norm, batch_norm_train, channel_norm),
    )
}
