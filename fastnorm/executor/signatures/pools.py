"""The pools of the module ``_kernels``. Images have the axes (batch, channel, row, pixel)."""

from typing import NamedTuple, Protocol

from fastnorm.executor.signatures.base import Binder, View, Window, signature


@signature
class PoolAxis(NamedTuple):
    """How a pooling window moves along one axis."""

    length: int
    size: int
    stride: int
    padding: int
    padding_after: int
    outputs: int


@signature
class PoolCall(NamedTuple):
    """A volume is pooled plane by plane."""

    x: View
    out: View
    rows: PoolAxis
    columns: PoolAxis
    planar: bool
    averages: bool
    counts_padding: bool


@signature
class PoolGradientCall(NamedTuple):
    """Only the float32 and float64 builds take it."""

    forward: PoolCall  # whose `out` holds the gradient of the result; an average does not read its `x`
    dx: View


@signature
class DivisorsCall(NamedTuple):
    counts: View  # receives how many values each window averages
    axis: PoolAxis
    counts_padding: bool


@signature
class BytePoolCall(NamedTuple):
    """Only the float32 build takes it. The channels come last, adjoin, and are at least 16."""

    x: View
    out: View
    rows: Window
    columns: Window


class PoolKernels(Protocol):
    pool: Binder[PoolCall]
    pool_gradient: Binder[PoolGradientCall]
    max_pool_2x2_gradient: Binder[PoolGradientCall]  # for windows that just cover the image
    pool_divisors: Binder[DivisorsCall]
    byte_max_pool: Binder[BytePoolCall]
