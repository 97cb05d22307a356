"""Resizes: bilinear and nearest in the module ``_kernels``, and any filter in ``_resampling``."""

from enum import IntEnum
from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, View, signature


@signature
class CoordinateRule(NamedTuple):
    """A ResizeAxis of launch/resize/axes.py, in numbers."""

    length: int
    size: int
    scale: float  # 0 for size / length
    offset: float
    shift: float
    corners: bool
    divides: bool
    symmetric: bool
    lone_is_first: bool
    nearest: bool
    rounds_up: bool
    nudge: float  # added to a coordinate before it is rounded


@signature
class Filter(NamedTuple):
    """How inputs are weighted, except along an axis that takes the nearest one."""

    radius: int = 1  # 1 is linear, 2 cubic and 3 Lanczos
    antialias: bool = False  # the filter widens by as much as the axis shrinks
    excludes: bool = False  # taps beyond the ends are dropped; otherwise they repeat the ends
    cubic: float = 0.0  # the coefficient


@signature
class BilinearCall(NamedTuple):
    """Bilinear or nearest resize of images, or nearest resize of volumes, which takes no epilogue."""

    x: View
    out: View
    slices: CoordinateRule
    rows: CoordinateRule
    columns: CoordinateRule
    planar: bool


@signature
class SourcesCall(NamedTuple):
    """Lists the two inputs that each output lies between, and the second's weight."""

    before: View
    after: View
    fractions: View | None
    axis: CoordinateRule


@signature
class SignalGradientCall(NamedTuple):
    """The axes are (batch, channel, sample). Only the float32 and float64 builds take it."""

    dx: View
    grad: View
    axis: CoordinateRule


class ChannelLayout(IntEnum):
    """_native/resize/separable_plan.pxd lists these in the same order."""

    PLANAR = 0
    FEW_INTERLEAVED = 1
    MANY_INTERLEAVED = 2


@signature
class SeparableCall(NamedTuple):
    """The axes are (batch, channel, slice, row, pixel)."""

    source: View
    out: View
    slices: CoordinateRule
    rows: CoordinateRule
    columns: CoordinateRule
    filter: Filter
    layout: int
    transposed: bool  # in the source, the pixels of a column adjoin
    backward: bool  # the source is the gradient of a result, and `out` receives that of the input


@signature
class TapsCall(NamedTuple):
    """Lists each output's first input, its number of taps and their weights."""

    firsts: View
    counts: View
    weights: View | None
    axis: CoordinateRule
    filter: Filter


@signature
class NearestBytesCall(NamedTuple):
    """The axes are (row, pixel, channel), and the type is any."""

    image: View
    out: View  # dense


class ResizeKernels(Protocol):
    resize: Binder[BilinearCall]
    resize_sources: Binder[SourcesCall]
    signal_resize_gradient: Binder[SignalGradientCall]


class ResamplingKernels(Protocol):
    converts_halves: bool  # float16 and bfloat16 are read and written as they are
    separable: Binder[SeparableCall]
    taps: Binder[TapsCall]
    nearest_bytes: Binder[NearestBytesCall]
