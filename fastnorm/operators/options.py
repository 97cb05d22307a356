"""The options of each family of operators. An operator that has none takes None.

They are named tuples: frozen, cheap to make, and open to the functions that look for free lengths.
"""

from collections.abc import Callable, Sequence
from types import EllipsisType
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, Shape
from fastnorm.launch.conv.geometry import Geometry
from fastnorm.launch.matmul.integers import Rounding
from fastnorm.launch.pool.pooling import PoolAxis
from fastnorm.launch.resize.axes import LINEAR, Filter, ResizeAxis

Axes: TypeAlias = tuple[int, ...]
Key: TypeAlias = tuple[int | slice | EllipsisType | np.ndarray | None, ...]
# These are the amounts of padding before and after each axis.
Widths: TypeAlias = tuple[tuple[int, int], ...]


class AxisOptions(NamedTuple):
    axis: int


class ReduceOptions(NamedTuple):
    axes: Axes
    ddof: float = 0


class TransposeOptions(NamedTuple):
    axes: Axes


class ShapeOptions(NamedTuple):
    shape: Shape


class KeyOptions(NamedTuple):
    key: Key


class GatherOptions(NamedTuple):
    wraps: bool = True  # a negative index counts from the end


class PadOptions(NamedTuple):
    widths: Widths
    mode: str = "constant"


class CastOptions(NamedTuple):
    dtype: np.dtype


class ActivationOptions(NamedTuple):
    negative_slope: float = NEGATIVE_SLOPE


class LinearOptions(NamedTuple):
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE


class ConvOptions(NamedTuple):
    """A transposed convolution has the `geometry` of the convolution from its result to its input."""

    geometry: Geometry
    nhwc: bool = False  # the shapes have the channels last
    algorithm: str = "auto"
    precision: str = "default"
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE
    plane: Shape = ()  # the spatial lengths of a transposed convolution's result


class IntegerProductOptions(NamedTuple):
    geometry: Geometry | None  # None for a matrix product
    dtype: np.dtype
    is_small: bool  # a guess that most of x is near its lowest value
    rounding: Rounding = Rounding()
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE


class NibbleProductOptions(NamedTuple):
    bits: int  # 4 or 8
    may_quantize: bool  # the model allows x to be quantized
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE


class NormOptions(NamedTuple):
    """A norm reads either `axis` or `channel_axis`, and only a group norm reads `num_groups`."""

    eps: float = 0.0
    axis: int | Axes = -1
    channel_axis: int = 1
    num_groups: int = 1
    activation: str | None = None
    negative_slope: float = NEGATIVE_SLOPE
    statistics: bool = False  # the mean and the variance are results too, one value a group in C order


# The operators with these options can apply an activation to their result.
Activated: TypeAlias = (
    LinearOptions | ConvOptions | IntegerProductOptions | NibbleProductOptions | NormOptions
)


class RunningUpdateOptions(NamedTuple):
    momentum: float
    samples: int | None  # of each statistic, if the variance is to be unbiased


class PoolOptions(NamedTuple):
    axes: Sequence[PoolAxis]
    nhwc: bool = False
    count_include_pad: bool | None = None  # None for a maximum


class BytePoolOptions(NamedTuple):
    axes: Sequence[PoolAxis]


class ResizeOptions(NamedTuple):
    axes: Sequence[ResizeAxis]
    nhwc: bool = False
    kind: Filter = LINEAR


class ImageResizeOptions(NamedTuple):
    axes: tuple[ResizeAxis, ...]
    kind: Filter


class SampleOptions(NamedTuple):
    mode: str = "linear"
    padding: str = "zeros"
    aligned: bool = False
    in_pixels: bool = False  # the coordinates are not scaled to run from -1 to 1


class RoiAlignOptions(NamedTuple):
    bins: tuple[int, int]
    samples: int
    half_pixel: bool
    largest: bool
    scale: float


class RoiPoolOptions(NamedTuple):
    bins: tuple[int, int]
    scale: float


class AttendOptions(NamedTuple):
    causal: bool
    scale: float


class RotateOptions(NamedTuple):
    interleaved: bool
    scale: float = 1.0


class EinsumOptions(NamedTuple):
    equation: str
    optimize: bool | Literal["greedy", "optimal"] | Sequence[object]


class EmbeddingOptions(NamedTuple):
    padding: int | None  # the row that gets no gradient


class BagOptions(NamedTuple):
    averages: bool
    wraps: bool = True


class ScatterOptions(NamedTuple):
    reduction: str
    wraps: bool


class TopOptions(NamedTuple):
    k: int
    largest: bool


class FoundOptions(NamedTuple):
    found: int  # how many elements are selected, which an earlier step has counted


class UniqueOptions(NamedTuple):
    sorts: bool


class SuppressOptions(NamedTuple):
    most: int
    centred: bool


class FftOptions(NamedTuple):
    length: int
    inverse: bool
    onesided: bool


class FrameOptions(NamedTuple):
    length: int
    step: int


class RecurrentOptions(NamedTuple):
    reverses: bool


class DropoutOptions(NamedTuple):
    rate: float
    draw: int  # a plan would take two masks with the same number for one


class DrawOptions(NamedTuple):
    fill: Callable[[list[np.ndarray], object], None]


class IfOptions(NamedTuple):
    split: int  # how many of the inputs after the condition are the first body's


class LoopOptions(NamedTuple):
    states: int
    sequences: int = 0
