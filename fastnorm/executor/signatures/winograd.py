"""The module ``_winograd``, and the binders of other modules that transform its filters."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, Pointer, View, signature
from fastnorm.executor.signatures.convolution import ConvCall
from fastnorm.executor.signatures.products import QuantizerPointer


@signature
class WinogradCall(NamedTuple):
    conv: ConvCall
    gains: View  # the guard's factors for the channels: a row for a tile's peak, and one for its boxes
    uneven: View  # receives a bool for each tile; a flagged tile is not written
    any_uneven: View  # one bool, which is set if any tile is flagged
    balance: View | None  # what the channels are multiplied by before they are quantized
    tile: int
    sgemm: Pointer  # null unless BLAS multiplies
    quantizer: QuantizerPointer  # null unless the filters are int16


@signature
class WinogradGradientCall(NamedTuple):
    """Adds some rows of tiles to the gradient of the transformed filters. Row 0 starts the sums afresh."""

    conv: ConvCall  # `out` is the result's gradient, which is read, and `filters` receives the sums
    first_row: int
    rows: int


@signature
class GradientTapsCall(NamedTuple):
    """Takes the gradient of the transformed filters to that of the taps, and counts the doubtful values."""

    sums: View  # (position, layer, padded channel, output)
    taps: View  # (tap, layer, channel, output)
    channel_doubts: View  # (layer, channel)
    output_doubts: View  # (slab, tap, output)


@signature
class FilterTransformCall(NamedTuple):
    weight: View  # dense, with the axes (output, channel, 3, 3)
    packed: View
    tile: int
    for_blas: bool


@signature
class RemaindersCall(NamedTuple):
    weight: View  # dense, with the axes (output, channel, tap)
    remainders: View
    packed: View  # the transformed filters
    points: int
    chunk: int  # the outputs in a chunk of `packed`
    panel: int
    restores: bool  # it writes the weights, and not the remainders
    first_gain: float  # what the transform multiplies each of a row's three taps by
    middle_gain: float
    last_gain: float


class WinogradKernels(Protocol):
    convolve: Binder[WinogradCall]
    gradient: Binder[WinogradGradientCall]
    gradient_taps: Binder[GradientTapsCall]

    def filter_transform(self, tile: int) -> list[float]: ...
