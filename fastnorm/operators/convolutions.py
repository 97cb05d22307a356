"""Convolutions. A signal is an image of one row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import Shape, float_type, shaped
from fastnorm.arrays.lengths import same
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW, Array, Epilogue, Queue
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.filter_gradient import filter_gradient
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.transposed import swapped_filters, transposed_convolution
from fastnorm.launch.elementwise.activations import fused
from fastnorm.launch.elementwise.reductions import total
from fastnorm.launch.images import caller_axes, caller_shape, kernel_axes, kernel_shape
from fastnorm.operators.base import FULL_PRECISION, Gradients, Hlo, Layout, Operator, builder
from fastnorm.operators.elementwise import before_activation, lower_activation, widened
from fastnorm.operators.options import ConvOptions


def _image_like(x: np.ndarray, shape: Shape, nhwc: bool) -> np.ndarray:
    return placeholder(caller_shape(shape, nhwc), float_type(x.dtype))


def _conv_job(
    name: str,
    options: ConvOptions,
    queue: Queue,
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    prepared: Filters | Convolver | None = None,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    in_plan: bool = True,
) -> Array:
    if isinstance(prepared, Convolver):
        # An eager call has made the Convolver from the same options, to check them.
        return prepared(x, residual, out)  # type: ignore[arg-type]
    geometry, nhwc, algorithm, precision, activation, negative_slope, _ = options
    filters, fused_activation = prepared or Filters(weight, bias), fused(activation, negative_slope)
    convolver = Convolver(name, filters, geometry, fused_activation, algorithm, nhwc, precision)
    return convolver.job(queue, x, residual, out, epilogue, in_plan=in_plan)


def _transposed_job(
    name: str,
    options: ConvOptions,
    queue: Queue,
    x: Array,
    weight: Array,
    bias: Array | None,
    *,
    prepared: Filters | None = None,
    out: Array | None = None,
    epilogue: Epilogue | None = None,
    in_plan: bool = True,
) -> Array:
    geometry, nhwc, algorithm, precision, activation, negative_slope, plane = options
    filters, fused_activation = prepared or Filters(weight, bias), fused(activation, negative_slope)
    return transposed_convolution(
        queue,
        x,
        filters,
        geometry,
        plane,
        out,
        epilogue,
        function=name,
        nhwc=nhwc,
        activation=fused_activation,
        algorithm=algorithm,
        precision=precision,
        in_plan=in_plan,
    )


def _run(
    job: Callable[..., Array],
    options: ConvOptions,
    *inputs: Array | None,
    prepared: Filters | None = None,
    out: Array | None = None,
) -> Array:
    return job(options, NOW, *inputs, prepared=prepared, out=out, in_plan=False)


def _infer_conv(
    name: str,
    options: ConvOptions,
    x: np.ndarray,
    _weight: object,
    _bias: object,
    residual: np.ndarray | None,
) -> np.ndarray:
    geometry, nhwc = options.geometry, options.nhwc
    result = _image_like(
        x, geometry.output_shape(name, kernel_shape(name, x.shape, nhwc, geometry.ndim)), nhwc
    )
    if residual is not None and not (
        residual.ndim == x.ndim and all(map(same, residual.shape, result.shape))
    ):
        shaped(name, "residual", residual, result.shape)
    return result


def _infer_transposed(_: str, options: ConvOptions, x: np.ndarray, *_weights: object) -> np.ndarray:
    return _image_like(x, (x.shape[0], options.geometry.channels, *options.plane), options.nhwc)


def _gradient(
    job: Callable[..., Any],
    options: ConvOptions,
    grad: np.ndarray,
    result: np.ndarray,
    image: np.ndarray,
    weight: np.ndarray,
    *added: np.ndarray | None,
) -> Gradients:
    """The gradient of a convolution's input is the transposed one, and the other way round."""
    geometry, nhwc, is_transposed = options.geometry, options.nhwc, bool(options.plane)
    unactivated = partial(job, options._replace(activation=None), NOW, image, weight, *added, in_plan=False)
    grad = before_activation(grad, result, unactivated, options.activation, options.negative_slope)
    planes, x, filters = kernel_axes(grad, nhwc), kernel_axes(image, nhwc), Filters(weight, None)
    precision = "high" if options.precision == "high" else "default"

    def of_x() -> Array:
        dx: Array
        if is_transposed:
            dx = Convolver("backward", filters, geometry, fused(None, 0), precision=precision)(planes)
        else:
            dx = transposed_convolution(
                NOW, planes, filters, geometry, x.shape[2:], precision=precision, in_plan=False
            )
        return caller_axes(dx, nhwc)

    def of_bias() -> Array:
        return total(planes, (0, *range(2, x.ndim)), is_replayed=True).ravel()

    is_plain = precision == "high" or options.algorithm == "direct"
    of_weight = partial(filter_gradient, *((x, planes) if is_transposed else (planes, x)), geometry, is_plain)
    return (of_x, of_weight, of_bias, grad)[: 2 + len(added)]


def _lowered(
    result: np.ndarray,
    x: Hlo,
    weight: Hlo,
    bias: Hlo | None,
    residual: Hlo | None,
    options: ConvOptions,
    **windows: object,
) -> Hlo:
    nhwc, rank = options.nhwc, result.ndim - 2
    x, axes = widened(kernel_axes(x, nhwc)), ", ".join(map(str, range(rank)))
    sums = builder(x).emit(
        "convolution",
        placeholder(kernel_axes(result, nhwc).shape, x.dtype),
        x,
        weight.astype(x.dtype),
        dimension_numbers=f"#stablehlo.conv<[b, f, {axes}]x[o, i, {axes}]->[b, f, {axes}]>",
        feature_group_count=options.geometry.groups,
        batch_group_count=1,
        precision_config=FULL_PRECISION,
        **windows,
    )
    sums = caller_axes(sums if bias is None else sums + bias.astype(x.dtype).reshape(-1, *[1] * rank), nhwc)
    if residual is not None:
        sums = sums + residual.astype(x.dtype)
    return lower_activation(result, sums, options.activation, options.negative_slope)


def _lower_conv(
    options: ConvOptions, result: np.ndarray, x: Hlo, weight: Hlo, bias: Hlo | None, residual: Hlo | None
) -> Hlo:
    _, strides, dilations, paddings = zip(*options.geometry.windows)
    padding = np.array([paddings, options.geometry.padding_after]).T
    windows = {"window_strides": strides, "rhs_dilation": dilations, "padding": padding}
    return _lowered(result, x, weight, bias, residual, options, **windows)


def _lower_transposed(options: ConvOptions, result: np.ndarray, x: Hlo, weight: Hlo, bias: Hlo | None) -> Hlo:
    geometry, lengths = options.geometry, kernel_axes(x, options.nhwc).shape[2:]
    sizes, strides, dilations, paddings = zip(*geometry.windows)
    before = (np.array(sizes) - 1) * dilations - paddings
    after = np.array(options.plane) + paddings - (np.array(lengths) - 1) * strides - 1
    filters = np.flip(swapped_filters(weight, geometry.groups), tuple(range(2, weight.ndim)))
    windows = {"lhs_dilation": strides, "rhs_dilation": dilations, "padding": np.array([before, after]).T}
    return _lowered(result, x, filters, bias, None, options, **windows)


def _layout(options: ConvOptions) -> Layout:
    """Most convolutions read either layout and write either, at no cost."""
    return Layout.FIRST if options.geometry.is_depthwise or options.nhwc else Layout.CHANNELS


def _by_rank(
    stem: str,
    job: Callable[..., Array],
    infer: Callable[..., Array],
    lower: Callable[..., Hlo],
    inputs: tuple[str, ...],
) -> dict[int, Operator[ConvOptions]]:
    names = {rank: f"{stem}{rank}d" for rank in (1, 2, 3)}
    return {
        rank: Operator[ConvOptions](
            name,
            partial(_run, partial(job, name)),
            partial(infer, name),
            partial(_gradient, partial(job, name)),
            lower,
            lambda _, x, weight, bias: Filters(weight, bias),
            partial(job, name),
            keeps_inputs=True,
            replays_gradient=True,
            takes_epilogue=True,
            layout=_layout,
            strided=True,
            inputs=inputs,
            overwrites="residual" if "residual" in inputs else None,
            takes_activation=True,
        )
        for rank, name in names.items()
    }


# The key is the number of spatial axes.
CONVOLUTIONS = _by_rank("conv", _conv_job, _infer_conv, _lower_conv, ("x", "weight", "bias", "residual"))
TRANSPOSED = _by_rank(
    "conv_transpose", _transposed_job, _infer_transposed, _lower_transposed, ("x", "weight", "bias")
)
CONV = CONVOLUTIONS[2]
