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
    """Applies :func:`~fastnorm.mse_loss` to an input and a target.

    Parameters
    ----------
    size_average, reduce : bool, optional
        PyTorch's older way to choose the reduction. If either is given, `reduction` is ignored.
    reduction : {"mean", "sum", "none"}
        Whether to average the losses, add them up, or return each one.

    Examples
    --------
    >>> fn.nn.MSELoss()(np.float32([1, 3]), [0, 0]).round(4)
    np.float32(5.0)
    """

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        return losses.mse_loss(x, target, reduction=self.reduction)


class L1Loss(_Loss):
    """Returns the mean of ``abs(x - target)``.

    It takes the parameters of :class:`MSELoss`.

    Examples
    --------
    >>> fn.nn.L1Loss()(np.float32([1, 3]), [0, 0]).round(4)
    np.float32(2.0)
    """

    def forward(self, x: Input[Array], target: Input[Array]) -> Array:
        return losses.l1_loss(x, target, reduction=self.reduction)


class BCELoss(_Loss):
    """Applies :func:`~fastnorm.binary_cross_entropy` to probabilities and their targets.

    It takes the parameters of :class:`MSELoss`, after this one.

    Parameters
    ----------
    weight : array_like, optional
        The factor of each loss. It broadcasts to the shape of the input.

    Examples
    --------
    >>> fn.nn.BCELoss()(np.float32([0.5]), [1]).round(4)
    np.float32(0.6931)
    """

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
    """Applies :func:`~fastnorm.binary_cross_entropy_with_logits` to logits and their targets.

    It takes the parameters of :class:`BCELoss`, and this one.

    Parameters
    ----------
    pos_weight : array_like, optional
        The factor of the term for positive targets. It broadcasts to the shape of the input.

    Examples
    --------
    >>> fn.nn.BCEWithLogitsLoss(pos_weight=[2.0])(np.float32([0]), [1]).round(4)
    np.float32(1.3863)
    """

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
    """Applies :func:`~fastnorm.cross_entropy` to logits and their targets, with the classes along axis 1.

    It takes the parameters of :class:`MSELoss`, and these.

    Parameters
    ----------
    weight : array_like, optional
        One weight for each class.
    ignore_index : int
        A label that adds nothing to the loss.
    label_smoothing : float
        The share of each target, from 0 to 1, that is spread evenly over the classes.

    Examples
    --------
    >>> fn.nn.CrossEntropyLoss()(np.float32([[0, 0]]), [1]).round(4)
    np.float32(0.6931)
    """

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
