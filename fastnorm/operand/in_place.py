"""The norms as methods that work in place."""

from __future__ import annotations

from typing import Self

from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import NEGATIVE_SLOPE
from fastnorm.launch.norm import batch_norms, group_norms, layer_norms
from fastnorm.launch.norm.layer_norms import Axes
from fastnorm.operand.calls import OnArrays, on_operands
from fastnorm.operand.dispatch import Arguments
from fastnorm.operand.syntax import Operand


class Normalizable(Operand):
    __slots__ = ()

    def _normalize(self, function: OnArrays, named: Arguments) -> Self:
        del named["self"]
        result = self._call_in_place(function, named)
        return (
            on_operands(function, {"x": self, **named, "out": self}) if result is NotImplemented else result
        )

    def layer_norm_(
        self,
        weight: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        *,
        axis: Axes = -1,
        eps: float = 1e-5,
    ) -> Self:
        """:func:`layer_norm` in place."""
        return self._normalize(layer_norms.layer_norm, locals())

    def rms_norm_(self, weight: ArrayLike | None = None, *, axis: Axes = -1, eps: float = 1e-5) -> Self:
        """:func:`rms_norm` in place."""
        return self._normalize(layer_norms.rms_norm, locals())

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
        """:func:`group_norm` in place."""
        return self._normalize(group_norms.group_norm, locals())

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
        """:func:`instance_norm` in place."""
        return self._normalize(group_norms.instance_norm, locals())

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
        """:func:`batch_norm` in place."""
        return self._normalize(batch_norms.batch_norm, locals())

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
        """:func:`channel_norm` in place."""
        return self._normalize(batch_norms.channel_norm, locals())
