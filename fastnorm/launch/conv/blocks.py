"""A mobile network's fused steps: a depthwise layer with its 1x1 neighbours, and a gated layer."""

from collections.abc import Callable
from typing import NamedTuple

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Epilogue, Queue, Signature, launch_with_epilogue
from fastnorm.executor.signatures.base import Binder, FusedActivation
from fastnorm.executor.signatures.convolution import BlockCall, BlockLayer, ConvCall, GatedCall
from fastnorm.launch.conv.algorithms.depthwise import pack_by_tap
from fastnorm.launch.conv.algorithms.direct import pack_panels
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.launch.images import fitted, kernel_axes, room_for


class Layer(NamedTuple):
    """A convolution whose activated result is multiplied by `gain` and then shifted."""

    filters: Filters
    geometry: Geometry
    activation: FusedActivation
    gain: float = 1.0
    shift: float = -0.0


class Images(NamedTuple):
    """A step's float32 arrays, which have the caller's axes and may lie in any order."""

    x: Array
    residual: Array | None
    out: Array
    epilogue: Epilogue | None
    nhwc: bool


def _packed(queue: Queue, layer: Layer | None, is_depthwise: bool = False) -> BlockLayer:
    if layer is None:
        return BlockLayer()
    filters = layer.filters
    packed = pack_by_tap(queue, filters, FLOAT32) if is_depthwise else pack_panels(queue, filters, FLOAT32, 1)
    return BlockLayer(packed, filters.dense_bias(queue, FLOAT32), layer.activation, layer.gain, layer.shift)


def _launch_channels_last(
    queue: Queue,
    binder: Binder[Signature],
    images: Images,
    call: Callable[[Array, Array | None, Array], Signature],
) -> None:
    """Launch ``call(x, residual, out)``, on copies of those arrays that are not channels-last."""
    x, residual, out, epilogue, nhwc = images
    x, out = fitted(queue, kernel_axes(x, nhwc), FLOAT32, False), kernel_axes(out, nhwc)
    if residual is not None:
        residual = fitted(queue, kernel_axes(residual, nhwc), FLOAT32, False)
    if epilogue:
        epilogue = epilogue._replace(operands=[kernel_axes(array, nhwc) for array in epilogue.operands])
    to = room_for(queue, out, FLOAT32, False)
    launch_with_epilogue(queue, binder, call(x, residual, to), to, epilogue)
    deliver(queue, to, out)


def mobile_block(
    queue: Queue,
    images: Images,
    expand: Layer | None,
    depthwise: Layer,
    project: Layer | None,
    row_means: Array | None = None,
) -> None:
    """A block that does not project can also write the mean of each row of its result."""
    row_means = None if row_means is None else kernel_axes(row_means, images.nhwc)
    means = None if row_means is None else room_for(queue, row_means, FLOAT32, False)
    layers = _packed(queue, expand), _packed(queue, depthwise, True), _packed(queue, project)
    channels, (down, across) = depthwise.geometry.channels, depthwise.geometry.windows
    multiply = kernels.products[FLOAT32].product
    _launch_channels_last(
        queue,
        kernels.convolution[FLOAT32].mobile_block,
        images,
        lambda x, residual, out: BlockCall(
            x, *layers, residual, out, means, channels, down, across, multiply
        ),
    )
    if means is not None:
        deliver(queue, means, row_means)


def gated_convolution(queue: Queue, images: Images, gate: Array, layer: Layer) -> None:
    """`gate` has the axes (batch, channel)."""
    filters, bias = pack_panels(queue, layer.filters, FLOAT32, 1), layer.filters.dense_bias(queue, FLOAT32)

    def call(x: Array, residual: Array | None, out: Array) -> GatedCall:
        conv = ConvCall(
            x=x,
            filters=filters,
            bias=bias,
            residual=residual,
            out=out,
            x_is_planar=False,
            out_is_planar=False,
            windows=layer.geometry.as_volume(),
            groups=1,
            activation=layer.activation,
            multiply=kernels.products[FLOAT32].product,
        )
        return GatedCall(conv, gate)

    _launch_channels_last(queue, kernels.convolution[FLOAT32].gated, images, call)
