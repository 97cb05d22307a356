"""The module ``_products``: float matrix products, the packing of their weights, and attention."""

from typing import TYPE_CHECKING, NamedTuple, NewType, Protocol

from fastnorm.executor.signatures.base import Binder, FusedActivation, Pointer, View, signature

if TYPE_CHECKING:
    from fastnorm.executor.signatures.winograd import FilterTransform1dCall, FilterTransformCall

MultiplyPointer = NewType("MultiplyPointer", Pointer)  # to the float microkernel
QuantizerPointer = NewType("QuantizerPointer", Pointer)  # to the Quantizer of the integers' module
NO_QUANTIZER = QuantizerPointer(Pointer(0))

# A key that is moved down by this much, as the oldest exporters do, is worth trying to leave out.
HIDDEN_SCORE = -9999.0


@signature
class MatmulCall(NamedTuple):
    """``out = activation(left @ right + bias + residual)``, with batch axes that broadcast.

    The float32 build also takes half types for `right` and, unless there are `pair_scales`, for `left` and
    `out`. A program needs an `out` of the build's own type. All but the factors have dense rows.
    """

    left: View
    right: View
    residual: View | None
    out: View
    bias: View | None
    pair_scales: View | None  # from `scale_weights`
    activation: FusedActivation
    is_packed: bool  # `right` comes from `pack_weights`


@signature
class PackCall(NamedTuple):
    weight: View
    packed: View


@signature
class NarrowCall(NamedTuple):
    """Rounds a dense vector of float32 to a half type, and tells whether that changes any bit."""

    source: View
    halves: View | None  # it is left unfinished if a bit changes
    changes: View  # a bool, which is set but never cleared
    is_bfloat: bool
    shares_out: bool  # among the team


@signature
class ScaleWeightsCall(NamedTuple):
    """Scales packed weights in place for the paired product."""

    packed: View
    pair_scales: View  # room for each column's scale and excess, followed by the features' balance
    columns: int
    depth: int


@signature
class SurveyLimits(NamedTuple):
    negligible_share: float  # of any output's balanced weights
    dead_share: float  # outputs this far below the mean size are not judged
    largest_gain: float
    smallest_gain: float  # relative to the largest


@signature
class PackedFilters(NamedTuple):
    """Float32 weights as [slab][panel][feature, tap][output]."""

    weights: View
    outputs: int
    features: int
    taps: int
    slab: int


@signature
class SurveyCall(NamedTuple):
    filters: PackedFilters
    limits: SurveyLimits
    gains: View  # the first becomes NaN if the weights are not fit
    negatives: View | None  # room for each output's count of negative weights
    sizes: View | None = None  # room for the sum of each output's absolute weights
    zeros: View | None = None  # room for each output's count of zero weights


@signature
class CoverageCall(NamedTuple):
    survey: SurveyCall  # one that has run, with a single slab
    box_gains: View  # with room for a multiple of 16 features


@signature
class Hiding(NamedTuple):
    """The last thing done to an attention's scores: a mask is added to them, or selects among them."""

    mask: int = 0  # its place among the program's views; 0 for none
    by_true: bool = False  # which of a mask's bools hides a key
    score: float = HIDDEN_SCORE  # what bools put there, or what a mask of floats is below
    gain: float = 1.0  # the most by which a score has grown when floats are added to it


@signature
class AttentionCall(NamedTuple):
    """``out = softmax(program(queries @ keys * scale)) @ values``. The program's first view is only a shape.

    Without a program or a quantizer, the float32 build also takes half types.
    """

    queries: View
    keys: View  # transposed
    values: View
    out: View  # with dense rows
    scale: float
    is_causal: bool  # query i sees only the keys up to i
    clears_nans: bool  # weights that are NaN become zero
    quantizer: QuantizerPointer  # null for products of floats
    hiding: Hiding


@signature
class Cache(NamedTuple):
    """A decoder's keys or values, by sequence, head, token and feature. All have dense rows.

    In the float32 build, the past and the present may have a half type.
    """

    past: View | None  # it may have no tokens
    added: View | None
    present: View


@signature
class ExtendCall(NamedTuple):
    """Each sequence's present is the first rows of its past, the added rows, and then zeros."""

    cache: Cache
    starts: View | None  # int64: the rows of each sequence's past that are kept, if not all


@signature
class DecodingCall(NamedTuple):
    """Two `ExtendCall`s, and an `AttentionCall` on the first rows of their presents."""

    queries: View  # by sequence, head of the caches, head that shares it, token and feature; with dense rows
    keys: Cache
    values: Cache
    starts: View | None
    filled: View | None  # int64: each sequence's values from this row on count as zeros
    out: View  # like the queries
    length: int  # the rows that are attended to
    clears_nans: bool


@signature
class AttentionGradientCall(NamedTuple):
    """The gradients of an `AttentionCall`, whose program may only apply a mask.

    The inputs' batch axes broadcast to those of `out_gradient`. The results are dense and have all those
    axes. The float32 build also takes half types, except for `score_gradient`.
    """

    queries: View
    keys: View  # not transposed
    values: View
    out_gradient: View
    query_gradient: View
    key_gradient: View  # with a further first axis: each share of the queries gives its own sum
    value_gradient: View  # likewise
    score_gradient: View | None  # of the masked scores; hidden ones may be left as they are
    scale: float
    is_causal: bool


class ProductKernels(Protocol):
    lanes: int
    panel: int  # the columns of a packed panel
    chunk: int  # the most columns in one call of the microkernel
    fewest_quantized: int  # queries and keys for which attention uses a quantizer
    converts_halves: bool  # the processor itself widens float16
    product: MultiplyPointer
    matmul: Binder[MatmulCall]
    attention: Binder[AttentionCall]
    extend: Binder[ExtendCall]
    decoding: Binder[DecodingCall]
    attention_gradient: Binder[AttentionGradientCall]
    pack_weights: Binder[PackCall]  # from [column][k], with any strides, to [slab][panel][k][column]
    pack_filters: Binder[PackCall]  # from a dense [group][column][k] to [group][panel][k][column]
    # Only the float32 build has these.
    scale_weights: Binder[ScaleWeightsCall]
    narrow: Binder[NarrowCall]
    survey: Binder[SurveyCall]
    coverage: Binder[CoverageCall]
    transform_filters: "Binder[FilterTransformCall]"
    transform_filters_1d: "Binder[FilterTransform1dCall]"

    def slab_for(self, depth: int) -> int: ...
