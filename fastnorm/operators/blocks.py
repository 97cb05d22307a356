"""The steps that a plan makes of a mobile network's layers. They take float32 images and constant weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import Array, Epilogue, Queue
from fastnorm.launch.conv.blocks import Images, Layer, gated_convolution, mobile_block
from fastnorm.launch.conv.filters import Filters, Unpack
from fastnorm.launch.elementwise.activations import fused
from fastnorm.launch.images import caller_shape, kernel_axes
from fastnorm.operators.base import Layout, Operator, only_in_plans, reduced_shape
from fastnorm.operators.options import ConvOptions


class Rescaled(NamedTuple):
    """A convolution, whose activated result is multiplied by `gain` and then shifted."""

    conv: ConvOptions
    gain: float = 1.0
    shift: float = -0.0


class BlockOptions(NamedTuple):
    expand: Rescaled | None
    depthwise: Rescaled
    project: Rescaled | None

    @property
    def layers(self) -> list[Rescaled]:
        return [layer for layer in self if layer]


class _BlockFilters(NamedTuple):
    layers: Sequence[Filters]

    def unpacker(self) -> Unpack | None:
        return self.layers[0].unpacker()


def _infer(x: np.ndarray, convs: Sequence[ConvOptions]) -> np.ndarray:
    shape = kernel_axes(x, convs[0].nhwc).shape
    for conv in convs:
        shape = conv.geometry.output_shape("conv2d", shape)
    return placeholder(caller_shape(shape, convs[0].nhwc), FLOAT32)


def _layout(conv: ConvOptions) -> Layout:
    return Layout.FIRST if conv.nhwc else Layout.CHANNELS


def _layer(options: Rescaled, filters: Filters) -> Layer:
    conv, gain, shift = options
    return Layer(filters, conv.geometry, fused(conv.activation, conv.negative_slope), gain, shift)


def _prepare_block(_: BlockOptions, _x: np.ndarray, *weights: np.ndarray | None) -> _BlockFilters:
    pairs = zip(weights[::2], weights[1::2])
    return _BlockFilters([Filters(weight, bias) for weight, bias in pairs if weight is not None])


def _block_job(
    options: BlockOptions,
    queue: Queue,
    x: Array,
    residual: Array | None,
    *_weights: Array | None,
    prepared: _BlockFilters,
    out: Array | tuple[Array, Array],
    epilogue: Epilogue | None = None,
) -> None:
    filters = iter(prepared.layers)
    expand = options.expand and _layer(options.expand, next(filters))
    depthwise = _layer(options.depthwise, next(filters))
    project = options.project and _layer(options.project, next(filters))
    result, row_means = out if isinstance(out, tuple) else (out, None)
    images = Images(x, residual, result, epilogue, options.depthwise.conv.nhwc)
    mobile_block(queue, images, expand, depthwise, project, row_means)


_WEIGHTS = "weight", "bias", "second_weight", "second_bias", "third_weight", "third_bias"
# The weights are those of the layers that it has, in their order.
MOBILE_BLOCK = Operator[BlockOptions](
    "mobile_block",
    only_in_plans,
    lambda options, x, *_: _infer(x, [layer.conv for layer in options.layers]),
    prepare=_prepare_block,
    job=_block_job,
    inputs=("x", "residual", *_WEIGHTS),
    packs=_WEIGHTS,
    overwrites="residual",
    takes_epilogue=True,
    layout=lambda options: _layout(options.depthwise.conv),
    strided=True,
)


def _infer_with_means(options: BlockOptions, x: np.ndarray, *_: object) -> tuple[np.ndarray, np.ndarray]:
    result = MOBILE_BLOCK.infer(options, x)
    across = 2 if options.depthwise.conv.nhwc else 3
    return result, placeholder(reduced_shape(result.shape, [across]), FLOAT32)


# It does not project, and its second result has the mean of each row of the first.
AVERAGING_BLOCK = replace(MOBILE_BLOCK, infer=_infer_with_means, takes_epilogue=False, overwrites=None)


def _gated_job(
    options: ConvOptions,
    queue: Queue,
    x: Array,
    _weight: Array,
    _bias: Array | None,
    residual: Array | None,
    gate: Array,
    *,
    prepared: Filters,
    out: Array,
    epilogue: Epilogue | None = None,
) -> None:
    images = Images(x, residual, out, epilogue, options.nhwc)
    gate = kernel_axes(gate, options.nhwc)[:, :, 0, 0]
    gated_convolution(queue, images, gate, _layer(Rescaled(options), prepared))


# It is a 1x1 convolution of ``x * gate``, where the gate has one pixel for each image.
GATED_CONV = Operator[ConvOptions](
    "gated_conv2d",
    only_in_plans,
    lambda options, x, *_: _infer(x, [options]),
    prepare=lambda _, x, weight, bias: Filters(weight, bias),
    job=_gated_job,
    inputs=("x", "weight", "bias", "residual", "gate"),
    overwrites="residual",
    takes_epilogue=True,
    layout=_layout,
    strided=True,
)
