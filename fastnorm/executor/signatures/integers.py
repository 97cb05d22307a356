"""The module ``_integers``: products of integers and of 4-bit weights."""

from typing import NamedTuple, Protocol, TypedDict

from fastnorm.executor.signatures.base import Binder, FusedActivation, View, Window, signature
from fastnorm.executor.signatures.products import MultiplyPointer, QuantizerPointer


@signature
class Requantization(NamedTuple):
    """How sums become bytes. They are rounded between `low` and `high`, and `zero` is added.

    With a residual, ``rounded * own_gain + residual * residual_gain + offset`` is rounded between the mixed
    limits first. A residual of signed bytes is read as unsigned ones that are 128 higher.
    """

    zero: int
    low: float
    high: float
    own_gain: float
    residual_gain: float
    offset: float
    mixed_low: float
    mixed_high: float


@signature
class IntegerLayerCall(NamedTuple):
    """A convolution. Its program's views have the channels as their last axis."""

    image: View  # [batch][row][pixel][word], in the form that the format's rows have
    panels: View
    out: View  # a matrix of float32, int32 or bytes
    residual: View | None  # a matrix
    bias: View | None
    gains: View | None  # of exact sums
    input_zero: View | None  # for rows of bytes
    column_sums: View | None  # of the weights, for rows of bytes
    offsets: View | None  # what each column's weights are short of; see blas/integers/offsets.pxd
    ones: View | None  # with offsets, the panel that sums a row
    balance: View | None  # a factor for each feature that it quantizes
    quantizes: bool  # the image still has floats; the window is then 1x1
    format: int
    saturates: bool  # the sums need blas/integers/saturation.pxd
    long_run_limit: int  # see blas/integers/runs.pxd; 0 if it does not apply
    short_run_limit: int
    depth: int  # of one tap
    block: int  # terms that share a scale
    column_words: int
    planes: int  # of a volume; 1 for an image
    out_planes: int
    height: int  # of the result
    width: int
    deep: Window
    down: Window
    across: Window
    activation: FusedActivation
    requantization: Requantization


@signature
class IntegerRowsCall(NamedTuple):
    """Turns an image of floats or bytes into the rows that a format multiplies."""

    image: View  # with a dense last axis
    rows: View  # dense
    zero: View | None  # of bytes
    balance: View | None  # a factor for each feature of floats
    block: int


@signature
class QuantizePanelsCall(NamedTuple):
    """Quantizes packed float matrices, which lie one after another, to int16."""

    packed: View
    out: View
    matrices: int
    columns: int
    taps: int
    depth: int


@signature
class RotatedLayerCall(NamedTuple):
    """A linear layer in rotated bytes. Its program's views have the columns as their last axis."""

    image: View  # [batch][row][pixel][channel] of floats, with a dense last axis
    factors: View  # for each channel, up to a whole chunk
    panels: View
    out: View  # a matrix
    residual: View | None  # a matrix
    bias: View | None
    centres: View | None  # a row for each image, up to a whole chunk
    centre_products: View | None  # a row for each image, up to a whole panel
    activation: FusedActivation


@signature
class RotatedPanelsCall(NamedTuple):
    """Rotates, quantizes and packs weights."""

    weight: View  # dense, with the axes (output, feature)
    factors: View  # for each feature, up to a whole chunk
    out: View


@signature
class CentresCall(NamedTuple):
    """Estimates the mean pixel of each image."""

    image: View  # [batch][row][pixel][channel], with a dense last axis
    out: View  # a row for each image, up to a whole chunk


@signature
class NibbleLayerCall(NamedTuple):
    """A linear layer with weights of 4 or 8 bits. Its program's views have the columns as their last axis."""

    x: View  # a matrix
    codes: View  # [strip][word][column]
    scales: View  # [strip][block][column], of float32 or a half type
    zeros: View | None  # likewise, of bytes
    out: View  # a matrix
    bias: View | None
    multiply: MultiplyPointer
    bits: int
    block_shift: int  # 2 ** block_shift terms share a scale
    row_bits: int  # 32 leaves the rows as floats, and 16 or 8 rounds them to integers
    activation: FusedActivation


class IntegerTraits(TypedDict):
    """A row of the table in blas/integers/formats.pxd."""

    has_scales: bool
    has_byte_rows: bool
    passes_per_word: int


class IntegerKernels(Protocol):
    INT16: int
    PAIRS: int
    BYTES: int
    DEPTHWISE: int
    strip: int  # columns of 4-bit or 8-bit weights that lie together
    has_pair_dot: bool  # int16 multiplies faster than float32
    has_byte_dot: bool
    byte_dot_is_signed: bool  # so are the rows of BYTES
    byte_step: int  # words of BYTES that make a step, and lie together in a panel
    byte_dot_saturates: bool
    quantizer: QuantizerPointer
    layer: Binder[IntegerLayerCall]
    winograd_layer: Binder[IntegerLayerCall]
    nibble_layer: Binder[NibbleLayerCall]
    rows: Binder[IntegerRowsCall]
    panels: Binder[QuantizePanelsCall]
    rotated_layer: Binder[RotatedLayerCall]
    rotated_panels: Binder[RotatedPanelsCall]
    centres: Binder[CentresCall]

    def traits(self, format: int) -> IntegerTraits: ...
    def run_limits(self, address: int, words: int) -> tuple[int, int]: ...
    def rotated_words(self, depth: int) -> int: ...
    def block_of_terms(self, depth: int) -> int: ...
    def row_words(self, depth: int, block: int) -> int: ...
    def column_words(self, depth: int) -> int: ...
