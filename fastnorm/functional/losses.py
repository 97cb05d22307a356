"""Losses, with PyTorch's meaning. Each has the dtype that its first argument gives."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import axis_index, choice, float_type, fraction, integer, is_float
from fastnorm.functional.inputs import check_broadcast, delivered, operand
from fastnorm.launch.elementwise.formulas import sum_of
from fastnorm.launch.elementwise.terms import BOOL
from fastnorm.operand.calls import call
from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators import losses
from fastnorm.operators.base import Operator, Traced, along
from fastnorm.operators.formulas import compute_type
from fastnorm.operators.options import AxisOptions, ReduceOptions
from fastnorm.operators.reductions import LOG_SOFTMAX
from fastnorm.replay import cached

REDUCTIONS = ("mean", "sum", "none")


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray)


def _known(value: Traced) -> Traced:
    """Returns a Tensor's array. Arrays and traced values stay as they are."""
    owner = leader([value])
    return value if owner is None or owner._priority else owner.numpy()


def _lifted(value: Traced, *others: object) -> Traced:
    """Returns an array as an operand of the others' kind, if they have one."""
    owner = leader(others)
    return owner._lift(value) if owner is not None and _is_array(value) else value


def _summed(each: Traced, axes: tuple[int, ...], divisor: Traced | int = 1) -> Traced:
    divisor = divisor if leader([divisor]) is not None else np.asarray(divisor)
    return call(losses.SCALED_SUM, (each, divisor), ReduceOptions(axes))


def _reduced(
    function: str,
    x: Traced,
    each: Traced,
    reduction: str,
    count: Traced | int,
    out: Operand | np.ndarray | None,
) -> Any:
    choice(function, "reduction", reduction, REDUCTIONS)
    if reduction != "none":
        each = _summed(each, tuple(range(each.ndim)), count if reduction == "mean" else 1)
    return delivered(function, each.astype(float_type(x.dtype), copy=False), out)


def _class_losses(x: Traced, axis: int, share: Traced, weight: Traced | None, smoothing: float) -> Traced:
    """Sums the losses over the classes, each with its `share` of what smoothing leaves."""
    dtype = compute_type(x)
    log_p = call(LOG_SOFTMAX, (x.astype(dtype, copy=False),), AxisOptions(axis))
    weight = np.ones((), dtype) if weight is None else along(weight, [axis], x.shape)
    smoothed = np.array(1 - smoothing, dtype), np.array(smoothing / x.shape[axis], dtype)
    return _summed(call(losses.SOFT_CROSS_ENTROPY, (log_p, share, weight, *smoothed), None), (axis,))


def _is_outside(values: Traced, most: Traced) -> Traced:
    return (values < 0) | (values > most)


def _in_range(values: np.ndarray, most: np.ndarray) -> bool:
    """Tells whether all values but NaNs are from 0 to `most`. It is a Job, so a cached call can repeat it."""
    return not values.size or not sum_of(_is_outside, BOOL, values, most)


def _usable_labels(labels: Traced, classes: int, ignore_index: int) -> tuple[Traced, Traced]:
    """Returns the labels with 0 for those that are ignored, and whether each counts: one True if all do."""
    given = _known(labels)
    labels = given.astype(np.int64, copy=False)
    if _is_array(labels) and not 0 <= ignore_index < classes and _in_range(labels, np.array(classes - 1.0)):
        return labels, np.array(True)
    # The largest of uint64 have become negative.
    counts = labels != ignore_index if ignore_index >= 0 or given.dtype.kind == "i" else np.array(True)
    labels = np.where(counts, labels, 0)
    # In a plan, the gather of the labels' logits checks them.
    if _is_array(labels) and not _in_range(labels, np.array(classes - 1.0)):
        wrong = given.ravel()[labels.view(np.uint64).argmax()]
        raise IndexError(f"cross_entropy: label {wrong} is out of range for {classes} classes")
    return labels, counts


def _label_losses(
    x: Traced, axis: int, target: Traced, weight: Traced | None, ignore_index: int, smoothing: float
) -> tuple[Traced, Traced | int]:
    """Returns each position's loss, with length 1 along the axis, and the sum of their weights."""
    shape = (*target.shape[:axis], 1, *target.shape[axis:])
    labels, counts = _usable_labels(target.reshape(shape), x.shape[axis], ignore_index)
    each, shares = call(losses.CROSS_ENTROPY, (x, labels, counts), AxisOptions(axis)), counts
    if weight is not None:
        shares = np.where(counts, _lifted(weight, labels).astype(each.dtype)[labels], 0)
        each = each * shares
    if smoothing:
        evenly = _class_losses(x, axis, np.zeros((), each.dtype), weight, smoothing).reshape(shape)
        each = each * (1 - smoothing) + np.where(counts, evenly, 0)
    return each, shares.sum() if shares.ndim else each.size


@cached
def cross_entropy(
    logits: Input[Array],
    target: Input[Array],
    weight: Input[Array] | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return the cross entropy of ``softmax(logits)`` with `target`.

    Parameters
    ----------
    logits : array_like
        The scores, with the classes along `channel_axis`. A vector is a single sample.
    target : array_like of int or float
        Either labels, in the shape of `logits` without that axis, or probabilities, in its whole shape.
        A label that is out of range raises IndexError.
    weight : array_like, optional
        One weight for each class. With labels, the mean is weighted by it too.
    ignore_index : int
        A label that adds nothing to the loss, or to the divisor of its mean.
    reduction : {"mean", "sum", "none"}
        Whether to average the losses, add them up, or return each one.
    label_smoothing : float
        The share of each target, from 0 to 1, that is spread evenly over the classes.
    channel_axis : int
        The axis that holds the classes.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    scalar, ndarray or Tensor
        One number or, with ``reduction="none"``, the losses in the shape of `logits` without the classes.

    Examples
    --------
    >>> fn.cross_entropy(np.float32([[0, 0], [5, -5]]), [1, -100]).round(4)
    np.float32(0.6931)
    """
    name = "cross_entropy"
    x, wanted = operand(name, "logits", logits), operand(name, "target", target)
    axis = axis_index(name, "channel_axis", 0 if x.ndim == 1 == channel_axis else channel_axis, x.ndim)
    ignore_index = integer(name, "ignore_index", ignore_index, -sys.maxsize - 1, sys.maxsize)
    smoothing = fraction(name, "label_smoothing", label_smoothing)
    positions = x.shape[:axis] + x.shape[axis + 1 :]
    weights = None if weight is None else operand(name, "weight", weight)
    if not x.shape[axis]:
        raise ValueError(f"{name}: logits of shape {x.shape} have no classes")
    if weights is not None and weights.shape != (x.shape[axis],):
        raise ValueError(f"{name}: weight must have shape {(x.shape[axis],)}, not {weights.shape}")
    x = _lifted(x, wanted, weights)
    if is_float(wanted.dtype) and wanted.shape == x.shape:
        each = _class_losses(x, axis, wanted, weights, smoothing)
        return _reduced(name, x, each, reduction, each.size, out)
    if wanted.dtype.kind not in "iu" or wanted.shape != positions:
        raise (ValueError if wanted.shape not in (positions, x.shape) else TypeError)(
            f"{name}: target must be integer labels of shape {positions} or float probabilities of shape "
            f"{x.shape}, not {wanted.dtype} of shape {wanted.shape}"
        )
    each, count = _label_losses(x, axis, wanted, weights, ignore_index, smoothing)
    return _reduced(name, x, each.reshape(positions) if reduction == "none" else each, reduction, count, out)


def _by_element(
    operators: dict[str, Operator[None]],
    prediction: object,
    wanted: object,
    reduction: str,
    out: Operand | np.ndarray | None,
    **weights: object,
) -> Any:
    name = operators["none"].name
    x, target = operand(name, "x", prediction), operand(name, "target", wanted)
    if target.shape != x.shape:
        raise ValueError(f"{name}: target must have shape {x.shape}, not {target.shape}")
    inputs = [x, target]
    for key, weight in weights.items():
        inputs.append(np.ones((), np.float32) if weight is None else operand(name, key, weight))
        check_broadcast(name, key, inputs[-1], x.shape)
    choice(name, "reduction", reduction, REDUCTIONS)
    return delivered(
        name, call(operators[reduction], inputs, None).astype(float_type(x.dtype), copy=False), out
    )


@cached
def mse_loss(
    x: Input[Array], target: Input[Array], *, reduction: str = "mean", out: Array | np.ndarray | None = None
) -> Array:
    """Return the mean of ``(x - target) ** 2``.

    Parameters
    ----------
    x, target : array_like
        The predictions and the true values, which have the same shape.
    reduction : {"mean", "sum", "none"}
        Whether to average the losses, add them up, or return each one.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    scalar, ndarray or Tensor
        One number or, with ``reduction="none"``, the losses in the shape of `x`.

    Examples
    --------
    >>> fn.mse_loss(np.float32([1, 2]), [1, 5])
    np.float32(4.5)
    """
    return _by_element(losses.SQUARED_ERROR, x, target, reduction, out)


@cached
def l1_loss(x: Input[Array], target: Input[Array], *, reduction: str = "mean") -> Array:
    """Compute the loss of ``nn.L1Loss``."""
    return _by_element(losses.ABSOLUTE_ERROR, x, target, reduction, None)


def _probabilities(function: str, name: str, value: object) -> Traced:
    values = operand(function, name, value)
    if _is_array(known := _known(values)) and not _in_range(known, np.ones((), np.float32)):
        # Unlike min and max, these see past a NaN.
        least, most = np.fmin.reduce(known, None), np.fmax.reduce(known, None)
        raise ValueError(f"{function}: {name} must hold probabilities, not values from {least} to {most}")
    return values


@cached
def binary_cross_entropy(
    x: Input[Array],
    target: Input[Array],
    weight: Input[Array] | None = None,
    *,
    reduction: str = "mean",
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return the mean of ``-weight * (target * log(x) + (1 - target) * log(1 - x))``.

    As in PyTorch, the logarithms are at least -100.

    Parameters
    ----------
    x, target : array_like
        The predicted and the true probabilities, which have the same shape. A value outside 0 to 1 raises
        ValueError. Compiled code does not check that, and gives NaN for such an `x`.
    weight : array_like, optional
        The factor of each loss. It broadcasts to the shape of `x`.
    reduction : {"mean", "sum", "none"}
        Whether to average the losses, add them up, or return each one.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    scalar, ndarray or Tensor
        One number or, with ``reduction="none"``, the losses in the shape of `x`.

    Examples
    --------
    >>> fn.binary_cross_entropy(np.float32([0.5, 0.9]), [0, 1], reduction="none").round(3)
    array([0.693, 0.105], dtype=float32)
    """
    name = "binary_cross_entropy"
    pair = _probabilities(name, "x", x), _probabilities(name, "target", target)
    return _by_element(losses.BINARY_ENTROPY, *pair, reduction, out, weight=weight)


@cached
def binary_cross_entropy_with_logits(
    x: Input[Array],
    target: Input[Array],
    weight: Input[Array] | None = None,
    *,
    pos_weight: Input[Array] | None = None,
    reduction: str = "mean",
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return the :func:`binary_cross_entropy` of ``sigmoid(x)``, accurately for any `x`.

    Parameters
    ----------
    x, target : array_like
        The logits and the true probabilities, which have the same shape.
    weight : array_like, optional
        The factor of each loss. It broadcasts to the shape of `x`.
    pos_weight : array_like, optional
        The factor of the term for positive targets. It broadcasts likewise.
    reduction : {"mean", "sum", "none"}
        Whether to average the losses, add them up, or return each one.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    scalar, ndarray or Tensor
        One number or, with ``reduction="none"``, the losses in the shape of `x`.

    Examples
    --------
    >>> fn.binary_cross_entropy_with_logits(np.float32([0, -200]), [1, 1], reduction="none").round(2)
    array([  0.69, 200.  ], dtype=float32)
    """
    if weight is None and pos_weight is None:
        return _by_element(losses.PLAIN_LOGIT_ENTROPY, x, target, reduction, out)
    return _by_element(losses.LOGIT_ENTROPY, x, target, reduction, out, weight=weight, pos_weight=pos_weight)
