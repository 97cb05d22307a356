"""The module ``_indexing``: top-k, non-max suppression, scatters, sampling, rotary embedding and bags."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, View, signature


@signature
class TopKCall(NamedTuple):
    values: View  # dense
    indices: View  # dense
    x: View  # a matrix with dense rows
    largest: bool


@signature
class SuppressionCall(NamedTuple):
    selected: View  # dense int32, by image, class and rank
    counts: View  # dense int64, by image and class
    boxes: View
    scores: View
    iou_threshold: View
    score_threshold: View | None
    centred: bool  # a box is a centre and a size, and not two corners


@signature
class ScatterCall(NamedTuple):
    """Combines ``updates[a, p, b]`` into ``out[a, indices[a, p, b], b]``."""

    out: View
    indices: View  # int64
    updates: View
    combination: int  # one of COMBINATIONS; only "none" takes any dtype
    wraps: bool  # a negative index counts from the end


@signature
class GridSampleCall(NamedTuple):
    out: View  # dense
    images: View  # with dense channels last
    grid: View  # by image, point and axis
    mode: int  # one of MODES
    padding: int  # one of PADDINGS
    align_corners: bool  # -1 and 1 are the centres of the outer pixels
    in_pixels: bool  # the coordinates count pixels instead


@signature
class RoiAlignCall(NamedTuple):
    out: View  # dense
    images: View  # with dense channels last
    boxes: View  # dense
    image_indices: View  # dense int64, one for each box
    sampling_ratio: int  # the samples along a bin, or 0 for one to a pixel
    half_pixel: bool  # the boxes count from pixels' corners
    takes_max: bool  # and not the mean
    spatial_scale: float


@signature
class RotaryCall(NamedTuple):
    """All views have four axes and dense rows."""

    out: View
    x: View
    cos: View
    sin: View
    interleaved: bool  # a pair is two neighbours, and not one feature from each half
    scale: float  # only for halves that have an angle for each feature


@signature
class EmbeddingBagCall(NamedTuple):
    out: View  # with dense rows
    table: View  # with dense rows
    indices: View  # int64, as are the starts and ends
    starts: View
    ends: View
    weights: View | None  # one for each index
    averages: bool
    # A negative index counts from the end. Otherwise, as in PyTorch, the bags must partition the indices.
    wraps: bool


class IndexingKernels(Protocol):
    COMBINATIONS: dict[str, int]
    MODES: dict[str, int]
    PADDINGS: dict[str, int]
    top_k: Binder[TopKCall]  # only in the float32 build
    suppress: Binder[SuppressionCall]  # only in the float32 build
    scatter: Binder[ScatterCall]
    grid_sample: Binder[GridSampleCall]
    roi_align: Binder[RoiAlignCall]
    rotate: Binder[RotaryCall]
    embedding_bags: Binder[EmbeddingBagCall]
