"""The module ``_elementwise``: programs, copies, reductions and gathers, for any dtype and strides."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, View, signature

if TYPE_CHECKING:
    import numpy as np


@signature
class ProgramCall(NamedTuple):
    """A program needs nothing but its own views."""


@signature
class ProgramSumCall(NamedTuple):
    """Sums a program's results without storing them. Its first view gives only a shape and an order."""

    out: View  # one float, for the sum over the divisor
    divisor: float


@signature
class CopyCall(NamedTuple):
    out: View
    source: View  # broadcasts to `out`
    integer_lanes: bool


@signature
class ReduceCall(NamedTuple):
    out: View  # the reduced axes have length 1
    source: View
    means: View | None  # for a variance, in the compute type
    axis_mask: int  # a bit for each reduced axis
    fold: int  # one of FOLDS
    negates: bool  # a minimum is the maximum of the negated values
    integer_lanes: bool
    averages: bool
    ddof: float  # what an average takes off the count


@signature
class SoftmaxCall(NamedTuple):
    out: View  # may be `source`
    source: View
    axis: int
    logarithm: bool


@signature
class CumsumCall(NamedTuple):
    out: View  # may be `source`
    source: View
    axis: int
    integer_lanes: bool


@signature
class GatherCall(NamedTuple):
    out: View
    source: View
    indices: Sequence[View]  # they broadcast to the leading axes of `out`
    wraps: bool  # a negative index counts from the end


class ElementwiseKernels(Protocol):
    FOLDS: dict[str, int]
    OPERATIONS: dict[str, int]
    NO_SLOT: int
    run_program: Binder[ProgramCall]
    sum_program: Binder[ProgramSumCall]
    copy: Binder[CopyCall]
    reduce: Binder[ReduceCall]
    softmax: Binder[SoftmaxCall]
    cumsum: Binder[CumsumCall]
    gather: Binder[GatherCall]  # only in the float64 build

    def encode(
        self,
        instructions: bytes,
        constants: bytes,
        views: int,
        temporaries: int,
        integers: bool,
        reads: int,
        cost: float,
    ) -> "np.ndarray": ...
