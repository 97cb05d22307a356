"""Log-softmax, each element's loss, and the sum of those. Losses of half types are float32 until that sum."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape, float_type
from fastnorm.arrays.region import placeholder
from fastnorm.jobs import gathers
from fastnorm.jobs.copies import copied
from fastnorm.jobs.formulas import evaluate
from fastnorm.jobs.queue import NOW
from fastnorm.jobs.reductions import reduced, total
from fastnorm.operators.base import Gradients, Operator, float_like, other_axes
from fastnorm.operators.formulas import compute_type, of_formula
from fastnorm.operators.shapes import GATHER

Axes = tuple[int, ...]
# float32 tells this many classes apart.
_MOST_IN_FLOAT32 = 2**24
# Reading every class is then quicker than a gather.
_FEW_CLASSES, _MANY_LABELS = 16, 1024


def _power(x: Any, peak: Any) -> Any:
    return np.exp(x - peak)


def _shifted(x: Any, peak: Any, logarithm: Any) -> Any:
    return x - peak - logarithm


def _softmax_parts(x: np.ndarray, axis: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The largest along the axis, the powers relative to that, and their sum."""
    peak = reduced("max", x, (axis,), x.dtype)
    powers = evaluate(_power, compute_type(x), x, peak)
    return peak, powers, reduced("sum", powers, (axis,), powers.dtype)


def _log_softmax(x: np.ndarray, axis: int) -> np.ndarray:
    if not x.size:
        return x.astype(float_type(x.dtype))
    peak, powers, sums = _softmax_parts(x, axis)
    result = powers if powers.dtype == x.dtype else float_type(x.dtype)
    return evaluate(_shifted, result, x, peak, evaluate(np.log, sums, sums))


def _expand_log_softmax(x: Any, axis: int) -> Any:
    shifted = x.astype(compute_type(x), copy=False)
    if x.size:
        shifted = shifted - shifted.max(axis, keepdims=True)
        shifted = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
    return shifted.astype(float_type(x.dtype))


def _log_softmax_rule(g: Any, y: Any, sums: Any) -> Any:
    return g - np.exp(y) * sums


LOG_SOFTMAX = Operator(
    "log_softmax",
    _log_softmax,
    lambda x, axis: float_like(x),
    lambda g, y, _, axis: (evaluate(_log_softmax_rule, y.dtype, g, y, total(g, (axis,))),),
    expand=_expand_log_softmax,
    keeps_result=True,
)


@lru_cache(16)
def _places(shape: Shape) -> tuple[np.ndarray, ...]:
    return np.indices(shape, sparse=True)


def _at_labels(labels: Any, axis: int) -> tuple[Any, ...]:
    """The index of each label's logit. The labels have length 1 along the classes' axis."""
    places = _places(labels.shape)
    return (*places[:axis], labels, *places[axis + 1 :])


def _classes(x: np.ndarray, axis: int) -> np.ndarray:
    numbers = np.arange(x.shape[axis], dtype=FLOAT32 if x.shape[axis] <= _MOST_IN_FLOAT32 else FLOAT64)
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _if_label(x: Any, classes: Any, labels: Any) -> Any:
    return np.where(classes == labels, x, 0)


def _surprise(picked: Any, peak: Any, sums: Any, counts: Any) -> Any:
    return np.where(counts > 0, np.log(sums) + (peak - picked), 0)


def _saving_surprises(x: np.ndarray, labels: np.ndarray, counts: np.ndarray, axis: int) -> tuple[Any, Any]:
    if not x.size:
        return np.empty(labels.shape, compute_type(x)), None
    are_few = x.shape[axis] < _FEW_CLASSES and labels.size >= _MANY_LABELS
    if are_few and x.strides[axis] == x.itemsize:
        # They would leave most lanes empty.
        x = copied(NOW, x, x.dtype, (axis, *other_axes(x.ndim, [axis])))
    peak, powers, sums = _softmax_parts(x, axis)
    if are_few or not gathers.can_gather(x, [labels]):
        picked = total(evaluate(_if_label, powers.dtype, x, _classes(x, axis), labels), (axis,))
    else:
        picked = NOW.empty(labels.shape, x.dtype)
        gathers.gather(NOW, x, _at_labels(labels, axis), picked)
    return evaluate(_surprise, sums.dtype, picked, peak, sums, counts), (powers, sums)


def _surprise_rule(powers: Any, g: Any, sums: Any, classes: Any, labels: Any, counts: Any) -> Any:
    return (powers / sums - (classes == labels)) * np.where(counts > 0, g, 0)


def _surprise_gradient(
    grad: np.ndarray, _: Any, x: np.ndarray, labels: np.ndarray, counts: np.ndarray, axis: int, saved: Any
) -> Gradients:
    if not x.size:
        return (np.empty(x.shape, x.dtype),)
    powers, sums = saved
    return (evaluate(_surprise_rule, powers, powers, grad, sums, _classes(x, axis), labels, counts),)


def _expand_surprise(x: Any, labels: Any, counts: Any, axis: int) -> Any:
    x = x.astype(compute_type(x), copy=False)
    peak = x.max(axis, keepdims=True)
    sums = _power(x, peak).sum(axis, keepdims=True)
    return _surprise(x._apply(GATHER, (x, *_at_labels(labels, axis)), {"wraps": False}), peak, sums, counts)


# -log_softmax(x) at each label, or 0 where it does not count.
SURPRISE = Operator(
    "cross_entropy",
    lambda *inputs, **options: _saving_surprises(*inputs, **options)[0],
    lambda x, labels, counts, axis: placeholder(labels.shape, compute_type(x)),
    _surprise_gradient,
    saving=_saving_surprises,
    expand=_expand_surprise,
    keeps_inputs=True,
)

WEIGHTED_SURPRISE = of_formula(
    "cross_entropy",
    lambda log_p, share, weight, kept, even: -log_p * (share * kept + even) * weight,
    lambda g, log_p, share, weight, kept, even: -g * (share * kept + even) * weight,
    lambda g, log_p, share, weight, kept, even: -g * log_p * kept * weight,
    lambda g, log_p, share, weight, kept, even: -g * log_p * (share * kept + even),
    widens=True,
)

SQUARED_ERROR = of_formula(
    "mse_loss",
    lambda x, target: np.square(x - target),
    lambda g, x, target: 2 * g * (x - target),
    lambda g, x, target: 2 * g * (target - x),
    widens=True,
)


def _logarithms(p: Any) -> tuple[Any, Any]:
    """Of p and 1 - p, bounded as in PyTorch."""
    return np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)


def _binary(p: Any, target: Any, weight: Any) -> Any:
    yes, no = _logarithms(p)
    return ((target - 1) * no - target * yes) * weight


BINARY_ENTROPY = of_formula(
    "binary_cross_entropy",
    _binary,
    lambda g, p, target, weight: g * weight * (p - target) / np.maximum(p * (1 - p), 1e-12),
    lambda g, p, target, weight: -g * weight * np.subtract(*_logarithms(p)),
    lambda g, p, target, weight: _binary(p, target, g),
    widens=True,
)


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


def _of_logits(x: Any, target: Any, weight: Any, boost: Any) -> Any:
    rest = np.log1p(np.exp(-abs(x)))
    return ((1 - target) * (np.maximum(x, 0) + rest) + boost * target * (np.maximum(-x, 0) + rest)) * weight


def _logits_rule(g: Any, x: Any, target: Any, weight: Any, boost: Any) -> Any:
    return g * weight * ((1 - target + boost * target) / (1 + np.exp(-x)) - boost * target)


LOGIT_ENTROPY = of_formula(
    "binary_cross_entropy_with_logits",
    _of_logits,
    _logits_rule,
    lambda g, x, target, weight, boost: g * weight * (boost * _softplus(-x) - _softplus(x)),
    lambda g, x, target, weight, boost: _of_logits(x, target, g, boost),
    lambda g, x, target, weight, boost: g * weight * target * _softplus(-x),
    widens=True,
)


def _infer_share(x: np.ndarray, _: np.ndarray, axes: Axes) -> np.ndarray:
    return placeholder([x.shape[axis] for axis in other_axes(x.ndim, axes)], x.dtype)


@np.errstate(all="ignore")
def _share(x: np.ndarray, divisor: np.ndarray, axes: Axes) -> np.ndarray:
    return np.asarray(total(x, axes).squeeze(axes) / divisor, x.dtype)


def _share_gradient(
    grad: np.ndarray, y: np.ndarray, x: np.ndarray, divisor: np.ndarray, axes: Axes
) -> Gradients:
    each = np.asarray(grad / divisor, x.dtype, "C")
    steps = iter(each.strides)
    # np.broadcast_to takes longer than a small loss.
    spread = np.ndarray(
        x.shape, x.dtype, each, 0, [0 if one in axes else next(steps) for one in range(x.ndim)]
    )
    return spread, lambda: -each * y


# The accurate sum over the axes, which go, by a divisor.
SHARE = Operator(
    "share",
    _share,
    _infer_share,
    _share_gradient,
    expand=lambda x, divisor, axes: x.sum(axes) / divisor.astype(x.dtype),
    keeps_inputs=True,
    keeps_result=True,
)
