"""The losses, as an exported model may compute beside its logits."""

from typing import Any

import numpy as np

from fastnorm.onnx.translations.standard.gathers import check_indices, grid_of, rows_of
from fastnorm.onnx.translations.table import Context, require, standard, translates, widened

_REDUCTIONS = "none", "sum", "mean"


@translates("NegativeLogLikelihoodLoss", reduction=_REDUCTIONS)
def _likelihood_loss(
    context: Context,
    x: Any,
    labels: Any,
    weights: Any = None,
    *,
    ignore_index: Any = None,
    reduction: str = "mean",
) -> Any:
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
    shares = counted.astype(x.dtype) if weights is None else np.where(counted, widened(weights)[labels], 0)
    picked = rows_of(x, *grid_of(context, labels[:, None], 1))[:, 0]
    losses = np.where(counted, shares * -picked, 0)
    return losses if reduction == "none" else losses.sum() / (1 if reduction == "sum" else shares.sum())


@translates("SoftmaxCrossEntropyLoss", attributes=("ignore_index", "reduction"), reduction=_REDUCTIONS)
def _cross_entropy_loss(context: Context, x: Any, *others: Any, **attributes: Any) -> Any:
    logarithms = standard("LogSoftmax", context._replace(opset=13), x, axis=1)
    return _likelihood_loss(context, logarithms, *others, **attributes), logarithms.astype(
        x.dtype, copy=False
    )
