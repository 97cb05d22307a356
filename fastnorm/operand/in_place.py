"""The norms as methods that work in place."""

from __future__ import annotations

from typing import Self

from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import NEGATIVE_SLOPE
from fastnorm.operand.calls import call
from fastnorm.operand.syntax import Operand
from fastnorm.operators import norms
from fastnorm.operators.options import Axes, NormOptions


class Normalizable(Operand):
    __slots__ = ()

    def layer_norm_(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        axis: int | Axes = -1,
        eps: float = 1e-5,
    ) -> Self:
        """Applies :func:`layer_norm` in place."""
        return call(norms.LAYER_NORM, (self, weight, bias), NormOptions(eps, axis), self)

    def rms_norm_(self, weight: ArrayLike | None = None, *, axis: int | Axes = -1, eps: float = 1e-5) -> Self:
        """Applies :func:`rms_norm` in place."""
        return call(norms.RMS_NORM, (self, weight), NormOptions(eps, axis), self)

    def group_norm_(
        self,
        num_groups: int,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        eps: float = 1e-5,
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
    ) -> Self:
        """Applies :func:`group_norm` in place."""
        options = NormOptions(
            eps,
            channel_axis=channel_axis,
            num_groups=num_groups,
            activation=activation,
            negative_slope=negative_slope,
        )
        return call(norms.GROUP_NORM, (self, weight, bias), options, self)

    def instance_norm_(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        eps: float = 1e-5,
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
    ) -> Self:
        """Applies :func:`instance_norm` in place."""
        options = NormOptions(
            eps, channel_axis=channel_axis, activation=activation, negative_slope=negative_slope
        )
        return call(norms.INSTANCE_NORM, (self, weight, bias), options, self)

    def batch_norm_(
        self,
        mean: ArrayLike,
        var: ArrayLike,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        eps: float = 1e-5,
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
    ) -> Self:
        """Applies :func:`batch_norm` in place."""
        options = NormOptions(
            eps, channel_axis=channel_axis, activation=activation, negative_slope=negative_slope
        )
        return call(norms.BATCH_NORM, (self, mean, var, weight, bias), options, self)

    def channel_norm_(
        self,
        mean: ArrayLike,
        divisor: ArrayLike,
        weight: ArrayLike,
        bias: ArrayLike,
        *,
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
    ) -> Self:
        """Applies :func:`channel_norm` in place."""
        options = NormOptions(channel_axis=channel_axis, activation=activation, negative_slope=negative_slope)
        return call(norms.CHANNEL_NORM, (self, mean, divisor, weight, bias), options, self)
