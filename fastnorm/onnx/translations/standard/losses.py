"""An exported model may compute these losses beside its logits."""

import numpy as np

from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.gathers import check_indices, grid_of, rows_of
from fastnorm.onnx.translations.table import Context, standard, translates, widened
from fastnorm.operators.base import Traced

_REDUCTIONS = "none", "sum", "mean"


@translates("NegativeLogLikelihoodLoss", reduction=_REDUCTIONS)
def _likelihood_loss(
    context: Context,
    x: Traced,
    labels: Traced,
    weights: Traced | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Traced:
    check_indices(labels)
    require(
        x.ndim > 1 and labels.shape == (x.shape[0], *x.shape[2:]),
        f"labels of shape {labels.shape} do not fit {x.shape}",
    )
    require(weights is None or weights.shape == x.shape[1:2], f"it needs {x.shape[1]} weights")
    x = widened(x)
    counted = (
        context.full(labels.shape, np.ones((), bool)) if ignore_index is None else labels != ignore_index
    )
    labels = np.where(counted, labels, 0)
    label_weights = (
        counted.astype(x.dtype) if weights is None else np.where(counted, widened(weights)[labels], 0)
    )
    picked = rows_of(x, *grid_of(context, labels[:, None], 1))[:, 0]
    losses = np.where(counted, label_weights * -picked, 0)
    return (
        losses if reduction == "none" else losses.sum() / (1 if reduction == "sum" else label_weights.sum())
    )


@translates("SoftmaxCrossEntropyLoss", reduction=_REDUCTIONS)
def _cross_entropy_loss(
    context: Context,
    x: Traced,
    labels: Traced,
    weights: Traced | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> tuple[Traced, Traced]:
    logarithms = standard("LogSoftmax", context._replace(opset=13), x, axis=1)
    loss = _likelihood_loss(
        context, logarithms, labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    return loss, logarithms.astype(x.dtype, copy=False)
