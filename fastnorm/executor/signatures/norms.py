"""The norms of the module ``_kernels``. Arrays are dense. Parameters and statistics have the compute type."""

from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, FusedActivation, View, signature

if TYPE_CHECKING:
    import numpy as np


class Arrangement(IntEnum):
    """How a norm's groups lie in memory. _native/norms/binders.pxd lists these in the same order."""

    OVER_AXES = 0  # [outer][middle][inner], with statistics over the middle and a weight for each element
    BY_CHANNEL = 1  # [outer][channel][inner], with statistics and a weight for each channel
    PLANAR_GROUPS = 2  # [sample][channel][inner], with statistics over `span` channels of a sample
    CHANNELS_LAST_GROUPS = 3  # the same, as [sample][inner][channel]


@signature
class NormGroups(NamedTuple):
    arrangement: int
    outer: int
    middle: int  # also the number of weights
    inner: int
    span: int = 1


@signature
class NormCall(NamedTuple):
    """Only OVER_AXES with an `inner` of 1 takes a residual, and only the others take an activation."""

    x: View
    out: View
    weight: View | None
    bias: View | None
    groups: NormGroups
    eps: float
    centred: bool  # false for RMS norm
    activation: FusedActivation
    mean: View | None = None  # written for each group, unless `given`
    var: View | None = None
    given: bool = False  # the statistics are read, for each channel
    divides: bool = False  # `var` holds channel_norm's divisor
    residual: View | None = None
    total: View | None = None  # receives x + residual, which is what is normalized


@signature
class NormGradientCall(NamedTuple):
    dx: View
    dweight: View
    dbias: View
    overflowed: View  # a bool, which is set if dweight or dbias reaches `largest_safe_sum`
    slab_sums: View  # scratch, as [slab][dweight, dbias][weight]
    grad: View
    x: View
    weight: View | None
    mean: View | None  # for each group; without them, the kernel measures x
    var: View | None
    groups: NormGroups
    eps: float
    centred: bool
    frozen: bool  # the statistics do not depend on x
    least_deviation: float  # below it, a variance may have underflowed, and x is measured again
    largest_safe_sum: float


class NormKernels(Protocol):
    norm: Binder[NormCall]
    norm_gradient: Binder[NormGradientCall]

    def normalize_plain_rows(
        self, x: View, weight: object, bias: object, axis: object, eps: object, centred: bool, out: object
    ) -> "np.ndarray | None": ...
