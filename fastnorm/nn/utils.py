"""Helpers for training, as in ``torch.nn.utils``."""

import math
from collections.abc import Iterable

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, float_type
from fastnorm.launch.elementwise.formulas import sum_of
from fastnorm.tensor.modes import no_grad
from fastnorm.tensor.tensor import Tensor

__all__ = ["clip_grad_norm_"]


def _norm(values: Tensor, order: float) -> float:
    """Half types are taken in float32."""
    dtype = COMPUTE_TYPES[float_type(values.dtype)]
    if order == 2:
        return math.sqrt(sum_of(np.square, dtype, values._read()))
    values = values.astype(dtype, copy=False)
    if math.isinf(order):
        return (abs(values).max() if order > 0 else abs(values).min()).item()
    if order == 0:
        return (values != 0).sum().item()
    return ((abs(values) ** order).sum() ** (1 / order)).item()


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the parameters' gradients so that, taken as one vector, their norm is at most `max_norm`.

    Parameters
    ----------
    parameters : Tensor or iterable of Tensor
        The parameters. Those without a gradient are skipped.
    max_norm : float
        The largest norm that the gradients may keep.
    norm_type : float or "inf"
        The order of the norm.
    error_if_nonfinite : bool
        Whether a norm that is NaN or infinite raises RuntimeError.
    foreach : bool, optional
        It is taken as in PyTorch, and has no effect.

    Returns
    -------
    Tensor
        The norm that the gradients had before.

    Examples
    --------
    >>> w = fn.Tensor(np.float32([0, 0]), requires_grad=True)
    >>> w.grad = np.float32([3, 4])
    >>> fn.nn.utils.clip_grad_norm_([w], 1).item(), w.grad.numpy().round(3)
    (5.0, array([0.6, 0.8], dtype=float32))
    """
    given = [parameters] if isinstance(parameters, Tensor) else parameters
    grads = [grad for parameter in given if (grad := parameter.grad) is not None and grad.size]
    if not grads:
        return Tensor(np.zeros((), FLOAT32))
    order = float(norm_type)
    with no_grad(), np.errstate(all="ignore"):
        total = _norm(Tensor(np.array([_norm(grad, order) for grad in grads], float)), order)
        if error_if_nonfinite and not math.isfinite(total):
            raise RuntimeError(
                f"clip_grad_norm_: the norm of the gradients is {total}, so they cannot be clipped"
            )
        if not (factor := float(max_norm) / (total + 1e-6)) >= 1:
            for grad in grads:
                grad *= factor
        return Tensor(np.array(total, grads[0].dtype))
