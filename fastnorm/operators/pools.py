"""Pooling. A signal is an image of one row."""

from functools import reduce

import numpy as np

from fastnorm.arrays.arguments import float_type
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.launch.images import caller_axes, caller_shape, image, kernel_axes
from fastnorm.launch.pool.pooling import divisors, pool_gradient, pooled
from fastnorm.operators.base import Gradients, Hlo, Operator, builder
from fastnorm.operators.elementwise import widened
from fastnorm.operators.options import PoolOptions


def _infer(options: PoolOptions, x: np.ndarray) -> np.ndarray:
    axes, nhwc, _ = options
    shape = *kernel_axes(x, nhwc).shape[:2], *(axis.outputs for axis in axes)
    return placeholder(caller_shape(shape, nhwc), float_type(x.dtype))


def _lower_pool(options: PoolOptions, result: np.ndarray, x: Hlo) -> Hlo:
    axes, nhwc, count_include_pad = options
    x = widened(kernel_axes(x, nhwc))
    padding = [
        (axis.padding, (axis.outputs - 1) * axis.stride + axis.size - axis.length - axis.padding)
        for axis in axes
    ]
    total = builder(x).emit(
        "reduce_window",
        placeholder(kernel_axes(result, nhwc).shape, x.dtype),
        x,
        builder(x).constant(-np.inf if count_include_pad is None else 0),
        body="maximum" if count_include_pad is None else "add",
        window_dimensions=(1, 1, *(axis.size for axis in axes)),
        window_strides=(1, 1, *(axis.stride for axis in axes)),
        padding=np.maximum([(0, 0), (0, 0), *padding], 0),
    )
    if count_include_pad is not None:
        total = total / reduce(
            np.multiply.outer, [divisors(axis, count_include_pad, x.dtype) for axis in axes]
        )
    return caller_axes(total, nhwc).astype(result.dtype)


def _pool(name: str) -> Operator[PoolOptions]:
    def job(options: PoolOptions, queue: Queue, x: Array, out: Array | None) -> Array:
        axes, nhwc, count_include_pad = options
        return pooled(queue, name, image(queue, name, x, nhwc, x.ndim), axes, out, count_include_pad)

    def run(options: PoolOptions, x: np.ndarray, out: np.ndarray | None = None) -> Array:
        return job(options, NOW, x, out)

    def gradient(options: PoolOptions, grad: np.ndarray, _: object, x: np.ndarray) -> Gradients:
        axes, nhwc, count_include_pad = options
        source = image(NOW, name, x, nhwc, x.ndim)
        return (pool_gradient(NOW, kernel_axes(grad, nhwc), source, axes, count_include_pad),)

    return Operator(
        name,
        run,
        _infer,
        gradient,
        _lower_pool,
        job=job,
        keeps_inputs=True,
        replays_gradient=True,
        strided=True,
    )


# The key is the number of spatial axes.
MAX_POOLS = {rank: _pool(f"max_pool{rank}d") for rank in (1, 2, 3)}
AVG_POOLS = {rank: _pool(f"avg_pool{rank}d") for rank in (1, 2, 3)}
