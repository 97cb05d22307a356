"""The module ``_winograd``, and the binders of other modules that transform its filters."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, Pointer, View, signature
from fastnorm.executor.signatures.convolution import ConvCall
from fastnorm.executor.signatures.products import QuantizerPointer


@signature
class GuardedCall(NamedTuple):
    """What both of Winograd's convolutions take."""

    conv: ConvCall
    gains: View  # the guard's factors for the channels: a row for a tile's peak, and one for its boxes
    uneven: View  # receives a bool for each tile; a flagged tile is not written
    any_uneven: View  # one bool, which is set if any tile is flagged
    sgemm: Pointer  # null unless BLAS multiplies


@signature
class WinogradCall(NamedTuple):
    guarded: GuardedCall
    balance: View | None  # what the channels are multiplied by before they are quantized
    tile: int
    in_depth: bool  # a volume's third axis is transformed too
    quantizer: QuantizerPointer  # null unless the filters are int16


@signature
class Parts(NamedTuple):
    """How the taps along one axis are dealt out to transforms. The taps of a part lie a stride apart."""

    points: int
    tile: int
    long: int  # so many parts have `taps` taps; the rest have one fewer, and need no last point
    firsts: Sequence[int]  # the first tap of each part, with the long parts first

    @property
    def taps(self) -> int:
        return self.points - self.tile + 1

    @property
    def planes(self) -> int:
        """The number of transformed values that a channel's taps become."""
        return (self.points - 1) * len(self.firsts) + self.long


@signature
class Winograd1dCall(NamedTuple):
    guarded: GuardedCall  # its flags are those of single pixels
    parts: Parts


@signature
class FilterTransform1dCall(NamedTuple):
    weight: View  # dense, with the axes (output, channel, layer, tap along the transformed axis, tap beside)
    packed: View
    stride: int
    for_blas: bool
    parts: Parts


@signature
class WinogradGradientCall(NamedTuple):
    """Adds some rows of tiles to the gradient of the transformed filters. Row 0 starts the sums afresh."""

    conv: ConvCall  # `out` is the result's gradient, which is read, and `filters` receives the sums
    first_row: int
    rows: int


@signature
class WinogradGradient1dCall(NamedTuple):
    """Does the same along one axis, for one of `shares` shares of the tiles."""

    conv: ConvCall
    share: int
    shares: int
    parts: Parts


@signature
class GradientTapsCall(NamedTuple):
    """Takes the gradient of the transformed filters to that of the taps, and counts the doubtful values."""

    sums: View  # (position, layer, padded channel, output)
    taps: View  # (tap, layer, channel, output)
    channel_doubts: View  # (layer, channel)
    output_doubts: View  # (slab, tap, output)
    is_square: bool  # the positions are those of F(4x4, 3x3), and not points along one axis


@signature
class FilterTransformCall(NamedTuple):
    weight: View  # dense, with the axes (output, channel, 3, 3), or one more 3 to transform in depth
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
    convolve_1d: Binder[Winograd1dCall]
    gradient: Binder[WinogradGradientCall]
    gradient_1d: Binder[WinogradGradient1dCall]
    gradient_taps: Binder[GradientTapsCall]

    def filter_transform(self, tile: int) -> list[float]: ...
