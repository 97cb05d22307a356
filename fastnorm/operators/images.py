"""Convolution and pooling. `nhwc` says whether the shapes have the channels last."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Pair, Shape, float_type, shaped
from fastnorm.arrays.lengths import same
from fastnorm.arrays.region import placeholder
from fastnorm.jobs import pointwise as _pointwise
from fastnorm.jobs.convolution_gradients import filter_gradient, swapped_filters, transposed_convolution
from fastnorm.jobs.convolver import Convolver, Geometry
from fastnorm.jobs.filters import Filters
from fastnorm.jobs.images import caller_axes, caller_shape, image, kernel_axes, kernel_shape
from fastnorm.jobs.pooling import Sweep, divisors, pool_gradient, pooled
from fastnorm.jobs.queue import NOW, Array, Epilogue, Queue
from fastnorm.operators.base import FULL_PRECISION, Gradients, Hlo, Layout, Operator, Options
from fastnorm.operators.elementwise import before_activation, lower_activation, widened
from fastnorm.runtime.precision import at_precision


def _image_like(x: np.ndarray, shape: Shape, nhwc: bool) -> np.ndarray:
    return placeholder(caller_shape(shape, nhwc), float_type(x.dtype))


def _prepare_filters(_: Array, weight: np.ndarray, bias: np.ndarray | None, **__: Any) -> Filters:
    return Filters(weight, bias)


def _conv_job(
    queue: Queue,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    geometry: Geometry,
    algorithm: str,
    nhwc: bool,
    activation: str | None,
    negative_slope: float,
    precision: str = "default",
    prepared: Filters | None = None,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
) -> Array:
    fused = _pointwise.fused(activation, negative_slope)
    convolver = Convolver(
        "conv2d", prepared or Filters(weight, bias), geometry, fused, algorithm, nhwc, precision
    )
    return convolver.job(queue, x, residual, out, epilogue)


_conv = partial(_conv_job, NOW)


def _infer_conv(
    x: np.ndarray,
    _: np.ndarray,
    __: Any,
    residual: np.ndarray | None,
    geometry: Geometry,
    nhwc: bool,
    **___: Any,
) -> np.ndarray:
    result = _image_like(x, geometry.output_shape("conv2d", kernel_shape("conv2d", x.shape, nhwc)), nhwc)
    if residual is not None and not (residual.ndim == 4 and all(map(same, residual.shape, result.shape))):
        shaped("conv2d", "residual", residual, result.shape)
    return result


def _conv_gradient(grad: np.ndarray, result: np.ndarray, *inputs: Any, **options: Any) -> Gradients:
    geometry, nhwc = options["geometry"], options["nhwc"]
    plain: dict[str, Any] = options | {"activation": None, "prepared": None}
    grad = before_activation(
        grad, result, lambda: _conv(*inputs, **plain), options["activation"], options["negative_slope"]
    )
    planes, x, weight = kernel_axes(grad, nhwc), kernel_axes(inputs[0], nhwc), inputs[1]

    def of_x() -> np.ndarray:
        with at_precision("high" if options.get("precision") == "high" else "default"):
            dx = transposed_convolution(NOW, planes, Filters(weight, None), geometry, x.shape[2:])
        return caller_axes(dx, nhwc)

    return of_x, lambda: filter_gradient(planes, x, geometry), lambda: planes.sum((0, 2, 3), float), grad


def _convolution(x: Hlo, weight: Hlo, bias: Hlo | None, shape: Shape, groups: int, **windows: Any) -> Hlo:
    x = widened(x)
    result = x.emit(
        "convolution",
        placeholder(shape, x.dtype),
        x,
        weight.astype(x.dtype),
        dimension_numbers="#stablehlo.conv<[b, f, 0, 1]x[o, i, 0, 1]->[b, f, 0, 1]>",
        feature_group_count=groups,
        batch_group_count=1,
        precision_config=FULL_PRECISION,
        **windows,
    )
    return result if bias is None else result + bias.astype(x.dtype)[:, None, None]


def _lower_conv(result: np.ndarray, x: Hlo, weight: Hlo, bias: Hlo, residual: Hlo, **options: Any) -> Hlo:
    geometry, nhwc = options["geometry"], options["nhwc"]
    _, strides, dilations, paddings = zip(*geometry.windows)
    windows = {"window_strides": strides, "rhs_dilation": dilations}
    padding = np.array([paddings, geometry.padding_after]).T
    shape = kernel_axes(result, nhwc).shape
    total = _convolution(
        kernel_axes(x, nhwc), weight, bias, shape, geometry.groups, padding=padding, **windows
    )
    total = caller_axes(total, nhwc)
    if residual is not None:
        total = total + residual.astype(total.dtype)
    return lower_activation(result, total, options["activation"], options["negative_slope"])


def _conv_layout(options: Options) -> Layout:
    """Most convolutions read either layout and write either, at no cost."""
    geometry = options["geometry"]
    is_depthwise = 1 < geometry.groups == geometry.channels == geometry.outputs
    return Layout.FIRST if is_depthwise or options.get("nhwc") else Layout.CHANNELS


CONV = Operator(
    "conv2d",
    _conv,
    _infer_conv,
    _conv_gradient,
    _lower_conv,
    _prepare_filters,
    _conv_job,
    keeps_inputs=True,
    overwrites=(3,),
    takes_epilogue=True,
    layout=_conv_layout,
    strided=True,
)


def _transposed_job(
    queue: Queue,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    geometry: Geometry,
    plane: Pair,
    prepared: Filters | None = None,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
) -> Array:
    return transposed_convolution(queue, x, prepared or Filters(weight, bias), geometry, plane, out, epilogue)


def _lower_transposed(
    result: np.ndarray, x: Hlo, weight: Hlo, bias: Hlo, geometry: Geometry, plane: Pair
) -> Hlo:
    sizes, strides, dilations, paddings = zip(*geometry.windows)
    before = (np.array(sizes) - 1) * dilations - paddings
    after = np.array(plane) + paddings - (np.array(x.shape[2:]) - 1) * strides - 1
    filters = swapped_filters(weight, geometry.groups)[:, :, ::-1, ::-1]
    windows = {"lhs_dilation": strides, "rhs_dilation": dilations, "padding": np.array([before, after]).T}
    return _convolution(x, filters, bias, result.shape, geometry.groups, **windows).astype(result.dtype)


# `geometry` is that of the convolution from the result's `plane` to the input.
CONV_TRANSPOSE = Operator(
    "conv_transpose2d",
    partial(_transposed_job, NOW),
    lambda x, weight, bias, geometry, plane: _image_like(x, (x.shape[0], geometry.channels, *plane), False),
    lower=_lower_transposed,
    prepare=_prepare_filters,
    job=_transposed_job,
    takes_epilogue=True,
    layout=_conv_layout,
    strided=True,
)


def _infer_planes(x: np.ndarray, plane: Sequence[int], nhwc: bool) -> np.ndarray:
    return _image_like(x, (*kernel_axes(x, nhwc).shape[:2], *plane), nhwc)


def _lower_pool(
    result: np.ndarray, x: Hlo, axes: Sequence[Sweep], nhwc: bool, count_include_pad: bool | None = None
) -> Hlo:
    x, (down, across) = widened(kernel_axes(x, nhwc)), axes
    padding = [
        (one.padding, (one.outputs - 1) * one.stride + one.size - one.length - one.padding) for one in axes
    ]
    total = x.emit(
        "reduce_window",
        placeholder(kernel_axes(result, nhwc).shape, x.dtype),
        x,
        x.constant(-np.inf if count_include_pad is None else 0),
        body="maximum" if count_include_pad is None else "add",
        window_dimensions=(1, 1, down.size, across.size),
        window_strides=(1, 1, down.stride, across.stride),
        padding=np.maximum([(0, 0), (0, 0), *padding], 0),
    )
    if count_include_pad is not None:
        total = total / np.outer(*(divisors(one, count_include_pad, x.dtype) for one in axes))
    return caller_axes(total, nhwc).astype(result.dtype)


def _pool(name: str) -> Operator:
    def job(
        queue: Queue, x: Array, axes: Sequence[Sweep], nhwc: bool, out: Array = None, **options: bool
    ) -> Array:
        return pooled(queue, name, image(queue, name, x, nhwc), axes, out, **options)

    def gradient(
        grad: np.ndarray,
        _: Any,
        x: np.ndarray,
        axes: Sequence[Sweep],
        nhwc: bool,
        count_include_pad: Any = None,
    ) -> Gradients:
        return (pool_gradient(kernel_axes(grad, nhwc), image(NOW, name, x, nhwc), axes, count_include_pad),)

    def infer(x: np.ndarray, axes: Sequence[Sweep], nhwc: bool, **_: Any) -> np.ndarray:
        return _infer_planes(x, [axis.outputs for axis in axes], nhwc)

    return Operator(
        name, partial(job, NOW), infer, gradient, _lower_pool, job=job, keeps_inputs=True, strided=True
    )


MAX_POOL, AVG_POOL = _pool("max_pool2d"), _pool("avg_pool2d")
