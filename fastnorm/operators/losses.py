"""Each element's loss, and the sum of those. Losses of half types are float32 until that sum."""

from functools import lru_cache
from typing import Any

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape
from fastnorm.arrays.memory import order_of
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.elementwise.formulas import evaluate
from fastnorm.launch.elementwise.reductions import softmax_now, total
from fastnorm.launch.indexing import gathers
from fastnorm.operators.base import Gradients, Operator, other_axes
from fastnorm.operators.formulas import compute_type, of_formula, softplus
from fastnorm.operators.options import AxisOptions, GatherOptions, ReduceOptions
from fastnorm.operators.reductions import LOG_SOFTMAX
from fastnorm.operators.shapes import GATHER

# float32 tells this many classes apart.
_MOST_IN_FLOAT32 = 2**24
# Reading every class is then quicker than a gather.
_FEW_CLASSES, _MANY_LABELS = 16, 1024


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


def _surprise(log_p: Any, counts: Any) -> Any:
    return np.where(counts > 0, 0 - log_p, 0)


def _saving_surprises(
    options: AxisOptions, x: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> tuple[Any, Any]:
    axis, dtype = options.axis, compute_type(x)
    if not x.size:
        return np.empty(labels.shape, dtype), None
    are_few = x.shape[axis] < _FEW_CLASSES and labels.size >= _MANY_LABELS
    # Few classes side by side would leave most lanes empty.
    order = (axis, *other_axes(x.ndim, [axis])) if are_few and x.strides[axis] == x.itemsize else None
    if order or x.dtype != dtype:
        x = copied(NOW, x, dtype, order or order_of(x))
        log_p = softmax_now(x, axis, x, logarithm=True)
    else:
        log_p = softmax_now(x, axis, logarithm=True)
    if are_few or not gathers.can_gather(log_p, [labels]):
        picked = total(evaluate(_if_label, dtype, log_p, _classes(x, axis), labels), (axis,))
    else:
        picked = NOW.empty(labels.shape, dtype)
        gathers.gather(NOW, log_p, _at_labels(labels, axis), picked)
    return evaluate(_surprise, picked, picked, counts), log_p


def _surprise_rule(log_p: Any, g: Any, classes: Any, labels: Any, counts: Any) -> Any:
    return (np.exp(log_p) - (classes == labels)) * np.where(counts > 0, g, 0)


def _surprise_gradient(
    options: AxisOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    saved: Any,
) -> Gradients:
    if not x.size:
        return (np.empty(x.shape, x.dtype),)
    return (evaluate(_surprise_rule, saved, saved, grad, _classes(x, options.axis), labels, counts),)


def _expand_surprise(options: AxisOptions, x: Any, labels: Any, counts: Any) -> Any:
    log_p = x._apply(LOG_SOFTMAX, (x.astype(compute_type(x), copy=False),), options)
    return _surprise(
        x._apply(GATHER, (log_p, *_at_labels(labels, options.axis)), GatherOptions(wraps=False)), counts
    )


# -log_softmax(x) at each label, or 0 where it does not count.
SURPRISE = Operator[AxisOptions](
    "cross_entropy",
    lambda options, *inputs: _saving_surprises(options, *inputs)[0],
    lambda _, x, labels, counts: placeholder(labels.shape, compute_type(x)),
    _surprise_gradient,
    saving=_saving_surprises,
    expand=_expand_surprise,
    inputs=("x", "labels", "counts"),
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

ABSOLUTE_ERROR = of_formula(
    "l1_loss",
    lambda x, target: abs(x - target),
    lambda g, x, target: g * np.sign(x - target),
    lambda g, x, target: g * np.sign(target - x),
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


def _of_logits(x: Any, target: Any, weight: Any, boost: Any) -> Any:
    rest = np.log1p(np.exp(-abs(x)))
    return ((1 - target) * (np.maximum(x, 0) + rest) + boost * target * (np.maximum(-x, 0) + rest)) * weight


def _logits_rule(g: Any, x: Any, target: Any, weight: Any, boost: Any) -> Any:
    return g * weight * ((1 - target + boost * target) / (1 + np.exp(-x)) - boost * target)


LOGIT_ENTROPY = of_formula(
    "binary_cross_entropy_with_logits",
    _of_logits,
    _logits_rule,
    lambda g, x, target, weight, boost: g * weight * (boost * softplus(-x) - softplus(x)),
    lambda g, x, target, weight, boost: _of_logits(x, target, g, boost),
    lambda g, x, target, weight, boost: g * weight * target * softplus(-x),
    widens=True,
)


# The same without weights, which is a fifth quicker.
PLAIN_LOGIT_ENTROPY = of_formula(
    "binary_cross_entropy_with_logits",
    lambda x, target: x * np.where(x > 0, 1 - target, -target) + np.log1p(np.exp(-abs(x))),
    lambda g, x, target: g * (1 / (1 + np.exp(-x)) - target),
    lambda g, x, target: -g * x,
    widens=True,
)


def _infer_share(options: ReduceOptions, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    return placeholder([x.shape[axis] for axis in other_axes(x.ndim, options.axes)], x.dtype)


@np.errstate(all="ignore")
def _share(options: ReduceOptions, x: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    return np.asarray(total(x, options.axes).squeeze(options.axes) / divisor, x.dtype)


def _share_gradient(
    options: ReduceOptions, grad: np.ndarray, y: np.ndarray, x: np.ndarray, divisor: np.ndarray
) -> Gradients:
    each = np.asarray(grad / divisor, x.dtype, "C")
    steps = iter(each.strides)
    # np.broadcast_to takes longer than a small loss.
    spread = np.ndarray(
        x.shape, x.dtype, each, 0, [0 if one in options.axes else next(steps) for one in range(x.ndim)]
    )
    return spread, lambda: -each * y


# The accurate sum over the axes, which go, by a divisor.
SHARE = Operator[ReduceOptions](
    "share",
    _share,
    _infer_share,
    _share_gradient,
    inputs=("x", "divisor"),
    expand=lambda options, x, divisor: x.sum(options.axes) / divisor.astype(x.dtype),
    keeps_inputs=True,
    keeps_result=True,
)
