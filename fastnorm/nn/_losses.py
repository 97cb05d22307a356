"""Losses as layers."""

import sys

from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import choice, fraction, integer
from fastnorm.functional import losses
from fastnorm.nn._module import Module, for_input
from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.tensor.tensor import Tensor


def _state(values: ArrayLike | None) -> Tensor | None:
    return None if values is None else Tensor(values)


class _Loss(Module):
    def __init__(
        self, size_average: bool | None = None, reduce: bool | None = None, reduction: str = "mean"
    ) -> None:
        # PyTorch's two older arguments overrule `reduction`.
        choice(type(self).__name__, "reduction", reduction, losses.REDUCTIONS)
        if size_average is not None or reduce is not None:
            reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
        self.reduction = reduction


class MSELoss(_Loss):
    """Applies :func:`~fastnorm.mse_loss`."""

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        return losses.mse_loss(x, target, reduction=self.reduction)


class L1Loss(_Loss):
    """Returns the mean of ``abs(x - target)``. `reduction` is as in :func:`~fastnorm.mse_loss`."""

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        return losses.l1_loss(x, target, reduction=self.reduction)


class BCELoss(_Loss):
    """Applies :func:`~fastnorm.binary_cross_entropy`."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
    ) -> None:
        self.weight = _state(weight)
        super().__init__(size_average, reduce, reduction)

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        (weight,) = for_input(leader([x, target]), self.weight)
        return losses.binary_cross_entropy(x, target, weight, reduction=self.reduction)


class BCEWithLogitsLoss(_Loss):
    """Applies :func:`~fastnorm.binary_cross_entropy_with_logits`."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        size_average: bool | None = None,
        reduce: bool | None = None,
        reduction: str = "mean",
        pos_weight: ArrayLike | None = None,
    ) -> None:
        self.weight, self.pos_weight = _state(weight), _state(pos_weight)
        super().__init__(size_average, reduce, reduction)

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        weight, pos_weight = for_input(leader([x, target]), self.weight, self.pos_weight)
        return losses.binary_cross_entropy_with_logits(
            x, target, weight, pos_weight=pos_weight, reduction=self.reduction
        )


class CrossEntropyLoss(_Loss):
    """Applies :func:`~fastnorm.cross_entropy`, with the classes along axis 1."""

    def __init__(
        self,
        weight: ArrayLike | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        name, self.weight = "CrossEntropyLoss", _state(weight)
        self.ignore_index = integer(name, "ignore_index", ignore_index, -sys.maxsize - 1, sys.maxsize)
        self.label_smoothing = fraction(name, "label_smoothing", label_smoothing)
        super().__init__(size_average, reduce, reduction)

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        return losses.cross_entropy(
            x,
            target,
            *for_input(leader([x, target]), self.weight),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
