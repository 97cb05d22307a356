"""Each element's loss, and the sum of those. Losses of half types are float32 until that sum."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64, Shape, float_type
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import copied
from fastnorm.launch.elementwise.formulas import Formula, evaluate, sum_of
from fastnorm.launch.elementwise.reductions import can_reduce, reduced, softmax_now, total
from fastnorm.launch.indexing import gathers
from fastnorm.operators.base import Gradients, Operator, Traced, applier, other_axes
from fastnorm.operators.formulas import compute_type, gradients_by, of_formula, softplus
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


def _at_labels(labels: Traced, axis: int) -> tuple[Traced, ...]:
    """Returns the index of each label's logit. The labels have length 1 along the classes' axis."""
    places = _places(labels.shape)
    return (*places[:axis], labels, *places[axis + 1 :])


def _classes(x: np.ndarray, axis: int) -> np.ndarray:
    numbers = np.arange(x.shape[axis], dtype=FLOAT32 if x.shape[axis] <= _MOST_IN_FLOAT32 else FLOAT64)
    return numbers.reshape(-1, *[1] * (x.ndim - 1 - axis))


def _if_label(x: Traced, classes: Traced, labels: Traced) -> Traced:
    return np.where(classes == labels, x, 0)


def _negative_log_likelihood(log_p: Traced, counts: Traced) -> Traced:
    return np.where(counts > 0, 0 - log_p, 0)


def _cross_entropy(
    options: AxisOptions, x: np.ndarray, labels: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray | None]:
    axis, dtype = options.axis, compute_type(x)
    if not x.size:
        return np.empty(labels.shape, dtype), None
    are_few = x.shape[axis] < _FEW_CLASSES and labels.size >= _MANY_LABELS
    # Few classes side by side would leave most lanes empty.
    order = (axis, *other_axes(x.ndim, [axis])) if are_few and x.strides[axis] == x.itemsize else None
    if order:
        x = copied(NOW, x, dtype, order)
    log_p = softmax_now(x, axis, x if order else None, logarithm=True, dtype=dtype)
    if are_few or not gathers.can_gather(log_p, [labels]):
        picked = total(evaluate(_if_label, dtype, log_p, _classes(x, axis), labels), (axis,))
    else:
        picked = NOW.empty(labels.shape, dtype)
        gathers.gather(NOW, log_p, _at_labels(labels, axis), picked)
    return evaluate(_negative_log_likelihood, picked, picked, counts), log_p


def _cross_entropy_rule(log_p: Traced, g: Traced, classes: Traced, labels: Traced, counts: Traced) -> Traced:
    return (np.exp(log_p) - (classes == labels)) * np.where(counts > 0, g, 0)


def _cross_entropy_gradient(
    options: AxisOptions,
    grad: np.ndarray,
    _: object,
    x: np.ndarray,
    labels: np.ndarray,
    counts: np.ndarray,
    saved: np.ndarray,
) -> Gradients:
    if not x.size:
        return (np.empty(x.shape, x.dtype),)
    out = saved if saved.dtype == x.dtype else x.dtype
    return (evaluate(_cross_entropy_rule, out, saved, grad, _classes(x, options.axis), labels, counts),)


def _expand_cross_entropy(options: AxisOptions, x: Traced, labels: Traced, counts: Traced) -> Traced:
    log_p = applier(x)._apply(LOG_SOFTMAX, (x.astype(compute_type(x), copy=False),), options)
    return _negative_log_likelihood(
        applier(x)._apply(GATHER, (log_p, *_at_labels(labels, options.axis)), GatherOptions(wraps=False)),
        counts,
    )


# The loss is -log_softmax(x) at each label, or 0 where the label does not count.
CROSS_ENTROPY = Operator[AxisOptions](
    "cross_entropy",
    lambda options, *inputs: _cross_entropy(options, *inputs)[0],
    lambda _, x, labels, counts: placeholder(labels.shape, compute_type(x)),
    _cross_entropy_gradient,
    saving=_cross_entropy,
    expand=_expand_cross_entropy,
    inputs=("x", "labels", "counts"),
    keeps_inputs=True,
)

SOFT_CROSS_ENTROPY = of_formula(
    "cross_entropy",
    lambda log_p, target, weight, confidence, smoothing: -log_p * (target * confidence + smoothing) * weight,
    lambda g, log_p, target, weight, confidence, smoothing: -g * (target * confidence + smoothing) * weight,
    lambda g, log_p, target, weight, confidence, smoothing: -g * log_p * confidence * weight,
    lambda g, log_p, target, weight, confidence, smoothing: -g * log_p * (target * confidence + smoothing),
    widens=True,
)


def _reduced(
    each: Operator[None], formula: Formula, rules: Sequence[Formula], averages: bool
) -> Operator[None]:
    """The mean or the sum of an elementwise loss takes one pass, which stores no element's loss."""

    def divisor(x: Traced) -> int:
        return x.size if averages else 1

    def run(_: None, x: np.ndarray, *operands: np.ndarray) -> np.ndarray:
        return sum_of(formula, float_type(x.dtype), x, *operands, divisor=divisor(x))

    def gradient(_: None, grad: np.ndarray, result: np.ndarray, *inputs: np.ndarray) -> Gradients:
        x = inputs[0]
        return gradients_by(rules, np.asarray(grad.astype(compute_type(x)) / divisor(x)), inputs)

    def expand(_: None, x: Traced, *operands: Traced) -> Traced:
        assert each.expand is not None
        losses = each.expand(None, x, *operands)
        return (losses.sum() / np.array(divisor(x), losses.dtype)).astype(float_type(x.dtype), copy=False)

    return replace(
        each,
        run=run,
        infer=lambda _, x, *operands: placeholder((), float_type(x.dtype)),
        gradient=gradient,
        expand=expand,
    )


def _elementwise_loss(name: str, formula: Formula, *rules: Formula) -> dict[str, Operator[None]]:
    """Returns an operator for each reduction."""
    each = of_formula(name, formula, *rules, widens=True)
    return {
        "none": each,
        "mean": _reduced(each, formula, rules, True),
        "sum": _reduced(each, formula, rules, False),
    }


ABSOLUTE_ERROR = _elementwise_loss(
    "l1_loss",
    lambda x, target: abs(x - target),
    lambda g, x, target: g * np.sign(x - target),
    lambda g, x, target: g * np.sign(target - x),
)
SQUARED_ERROR = _elementwise_loss(
    "mse_loss",
    lambda x, target: np.square(x - target),
    lambda g, x, target: 2 * g * (x - target),
    lambda g, x, target: 2 * g * (target - x),
)


def _logarithms(p: Traced) -> tuple[Traced, Traced]:
    """Returns the logarithms of p and 1 - p, bounded as in PyTorch."""
    return np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)


def _binary(p: Traced, target: Traced, weight: Traced) -> Traced:
    yes, no = _logarithms(p)
    return ((target - 1) * no - target * yes) * weight


BINARY_ENTROPY = _elementwise_loss(
    "binary_cross_entropy",
    _binary,
    lambda g, p, target, weight: g * weight * (p - target) / np.maximum(p * (1 - p), 1e-12),
    lambda g, p, target, weight: -g * weight * np.subtract(*_logarithms(p)),
    lambda g, p, target, weight: _binary(p, target, g),
)


def _of_logits(x: Traced, target: Traced, weight: Traced, boost: Traced) -> Traced:
    rest = np.log1p(np.exp(-abs(x)))
    return ((1 - target) * (np.maximum(x, 0) + rest) + boost * target * (np.maximum(-x, 0) + rest)) * weight


def _logits_rule(g: Traced, x: Traced, target: Traced, weight: Traced, boost: Traced) -> Traced:
    return g * weight * ((1 - target + boost * target) / (1 + np.exp(-x)) - boost * target)


LOGIT_ENTROPY = _elementwise_loss(
    "binary_cross_entropy_with_logits",
    _of_logits,
    _logits_rule,
    lambda g, x, target, weight, boost: g * weight * (boost * softplus(-x) - softplus(x)),
    lambda g, x, target, weight, boost: _of_logits(x, target, g, boost),
    lambda g, x, target, weight, boost: g * weight * target * softplus(-x),
)


# Without weights, the loss is a fifth quicker.
PLAIN_LOGIT_ENTROPY = _elementwise_loss(
    "binary_cross_entropy_with_logits",
    lambda x, target: x * np.where(x > 0, 1 - target, -target) + np.log1p(np.exp(-abs(x))),
    lambda g, x, target: g * (1 / (1 + np.exp(-x)) - target),
    lambda g, x, target: -g * x,
)


def _infer_scaled_sum(options: ReduceOptions, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    return placeholder([x.shape[axis] for axis in other_axes(x.ndim, options.axes)], x.dtype)


def _scaled_sum(options: ReduceOptions, x: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if len(options.axes) == x.ndim:
        return sum_of(np.positive, x.dtype, x, divisor=float(divisor))
    # Unlike `total`, this is a Job however small, so that a cached call can repeat it.
    sums = reduced("sum", x, options.axes, x.dtype) if can_reduce("sum", x) else total(x, options.axes)
    return evaluate(np.divide, x.dtype, sums.squeeze(options.axes), divisor)


def _scaled_sum_gradient(
    options: ReduceOptions, grad: np.ndarray, y: np.ndarray, x: np.ndarray, divisor: np.ndarray
) -> Gradients:
    each = np.asarray(grad / divisor, x.dtype, "C")
    steps = iter(each.strides)
    # np.broadcast_to takes longer than a small loss.
    spread = np.ndarray(
        x.shape, x.dtype, each, 0, [0 if axis in options.axes else next(steps) for axis in range(x.ndim)]
    )
    return spread, lambda: -each * y


# This operator sums accurately over the axes, drops them, and divides by a divisor.
SCALED_SUM = Operator[ReduceOptions](
    "scaled_sum",
    _scaled_sum,
    _infer_scaled_sum,
    _scaled_sum_gradient,
    inputs=("x", "divisor"),
    expand=lambda options, x, divisor: x.sum(options.axes) / divisor.astype(x.dtype),
    keeps_inputs=True,
    keeps_result=True,
)
