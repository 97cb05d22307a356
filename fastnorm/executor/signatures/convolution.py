"""The module ``_convolution``: direct and depthwise convolution, and the direct gradient of the filters."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, FusedActivation, View, Window, signature
from fastnorm.executor.signatures.products import MultiplyPointer


@signature
class Windows(NamedTuple):
    """The kernels always take a volume's three windows. An image's first one is a single point."""

    deep: Window
    down: Window
    across: Window


@signature
class ConvCall(NamedTuple):
    """Images have the axes (batch, channel, row, pixel), and volumes have planes before their rows."""

    x: View
    filters: View  # packed as the binder needs them
    bias: View | None  # only a gradient has none
    residual: View | None  # in the layout of `out`
    out: View
    x_is_planar: bool
    out_is_planar: bool
    windows: Windows
    groups: int
    activation: FusedActivation
    multiply: MultiplyPointer


@signature
class FallbackCall(NamedTuple):
    """Sums directly the tiles that Winograd's convolution left out."""

    conv: ConvCall
    uneven: View  # a bool for each tile
    tile: int  # its outputs along each axis
    spacing: int  # how far apart those lie


@signature
class GatedCall(NamedTuple):
    """A 1x1 convolution of ``x * gate``."""

    conv: ConvCall
    gate: View  # with the axes (batch, channel)


@signature
class BlockLayer(NamedTuple):
    """One layer of a BlockCall, which gives ``activation(sums + bias) * gain + shift``."""

    filters: View | None = None  # None for a layer that is left out
    bias: View | None = None
    activation: FusedActivation = FusedActivation(0, 0.0)
    gain: float = 1.0
    shift: float = -0.0


@signature
class BlockCall(NamedTuple):
    """A depthwise convolution between two optional 1x1 layers. The images are channels-last."""

    x: View
    expand: BlockLayer
    depthwise: BlockLayer
    project: BlockLayer
    residual: View | None  # for `project`
    out: View
    row_means: View | None  # like `out`, with one pixel for each row; only without `project`
    channels: int  # of the depthwise layer
    down: Window
    across: Window
    multiply: MultiplyPointer


@signature
class GroupPackingCall(NamedTuple):
    weight: View  # dense, with the axes (output, channel of its group, tap)
    packed: View


@signature
class FilterGradientCall(NamedTuple):
    x: View
    grad: View  # of the convolution's result
    sums: View  # added to; its axes are (slab, group, chunk, term and a spare row, output of the chunk)
    x_is_planar: bool
    grad_is_planar: bool
    windows: Windows
    multiply: MultiplyPointer


class ConvolutionKernels(Protocol):
    direct: Binder[ConvCall]
    direct_rows: Binder[ConvCall]
    depthwise: Binder[ConvCall]
    depthwise_3x3: Binder[ConvCall]
    depthwise_bands: Binder[ConvCall]
    depthwise_runs: Binder[ConvCall]
    mobile_block: Binder[BlockCall]  # float32 only
    gated: Binder[GatedCall]  # float32 only
    few_outputs: Binder[ConvCall]
    small_groups: Binder[ConvCall]
    pack_small_groups: Binder[GroupPackingCall]
    winograd_fallback: Binder[FallbackCall]
    filter_gradient: Binder[FilterGradientCall]
    depthwise_gradient: Binder[FilterGradientCall]  # planar only; its sums are (slab, channel, tap)
