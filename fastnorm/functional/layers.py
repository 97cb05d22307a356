"""Linear layers, softmax and attention."""

from __future__ import annotations

from typing import Any

import numpy as np

from fastnorm._native.runtime._launch import MOST_AXES
from fastnorm.arrays.arguments import axis_index, finite_number, flag, float_type, is_float
from fastnorm.arrays.memory import check_out
from fastnorm.functional.inputs import check_broadcast, delivered, operand
from fastnorm.operand.calls import call
from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators.attention import ATTEND, scores_shape
from fastnorm.operators.base import Operator, Traced
from fastnorm.operators.layers import AFFINE
from fastnorm.operators.options import AttendOptions, AxisOptions
from fastnorm.operators.reductions import LOG_SOFTMAX, SOFTMAX
from fastnorm.replay import cached


def checked_linear(name: str, x: object, weight: object, bias: object) -> Traced:
    rows, matrix = operand(name, "x", x), operand(name, "weight", weight)
    shift = None if bias is None else operand(name, "bias", bias)
    if matrix.ndim != 2:
        raise ValueError(f"{name}: weight must have the 2 axes (out, in), not shape {matrix.shape}")
    if rows.shape[-1:] != matrix.shape[1:]:
        raise ValueError(
            f"{name}: x must have {matrix.shape[1]} features in its last axis, not shape {rows.shape}"
        )
    if shift is not None and shift.shape != matrix.shape[:1]:
        raise ValueError(f"{name}: bias must have shape {matrix.shape[:1]}, not {shift.shape}")
    return call(AFFINE, (rows, matrix, shift), None)


@cached
def linear(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``x @ weight.T + bias``.

    Parameters
    ----------
    x : array_like
        The input, of shape (..., in_features).
    weight : array_like
        The matrix, of shape (out_features, in_features).
    bias : array_like, optional
        The shift, of shape (out_features,).
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape (..., out_features).

    Examples
    --------
    >>> fn.linear(np.float32([1, 2]), [[1, 0], [1, 1], [0, 3]], [0, 0, 10])
    array([ 1.,  3., 16.], dtype=float32)
    """
    return delivered("linear", checked_linear("linear", x, weight, bias), out)


def _along_lines(
    operator: Operator[AxisOptions], x: object, axis: int, out: Operand | np.ndarray | None
) -> Any:
    name = operator.name
    logits = operand(name, "x", x)
    options = AxisOptions(axis_index(name, "axis", axis, logits.ndim))
    if out is None:
        return call(operator, (logits,), options)
    if isinstance(out, Operand) or leader([logits]) is not None:
        return delivered(name, call(operator, (logits,), options), out)
    check_out(name, out, logits.shape, float_type(logits.dtype))
    return call(operator, (logits,), options, out)


@cached
def softmax(x: Input[Array], axis: int = -1, *, out: Array | np.ndarray | None = None) -> Array:
    """Return ``exp(x) / sum(exp(x))`` along `axis`, without overflow.

    Parameters
    ----------
    x : array_like
        The logits, with at least one axis.
    axis : int
        The axis along which the probabilities add up to 1.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape of `x`.

    Examples
    --------
    >>> fn.softmax(np.float32([1000, 1000, -np.inf]))
    array([0.5, 0.5, 0. ], dtype=float32)
    """
    return _along_lines(SOFTMAX, x, axis, out)


@cached
def log_softmax(x: Input[Array], axis: int = -1, *, out: Array | np.ndarray | None = None) -> Array:
    """Return the logarithm of :func:`softmax`. It stays finite where the softmax itself rounds to 0.

    Parameters
    ----------
    x : array_like
        The logits, with at least one axis.
    axis : int
        The axis along which the probabilities add up to 1.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape of `x`.

    Examples
    --------
    >>> fn.log_softmax(np.float32([0, -200])).round(3)
    array([   0., -200.], dtype=float32)
    """
    return _along_lines(LOG_SOFTMAX, x, axis, out)


def _checked_scores(q: Traced, k: Traced, v: Traced) -> tuple[int, ...]:
    shapes = f"{q.shape}, {k.shape} and {v.shape}"
    if not all(2 <= factor.ndim <= MOST_AXES for factor in (q, k, v)):
        raise ValueError(f"attention: q, k and v must have 2 to {MOST_AXES} axes, not shapes {shapes}")
    if not q.shape[-1] or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ValueError(
            "attention: q, k and v must have the shapes (..., queries, depth), (..., keys, depth) and "
            f"(..., keys, width), with a depth of 1 or more, not {shapes}"
        )
    try:
        return scores_shape(q, k, v)
    except ValueError:
        raise ValueError(f"attention: the leading axes of {shapes} do not broadcast") from None


@cached
def attention(
    q: Input[Array],
    k: Input[Array],
    v: Input[Array],
    mask: Input[Array] | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``softmax(q @ k.mT * scale + mask) @ v``, as PyTorch's ``scaled_dot_product_attention`` does.

    Parameters
    ----------
    q, k, v : array_like
        The queries, keys and values, of shapes (..., queries, depth), (..., keys, depth) and
        (..., keys, width). Their leading axes broadcast.
    mask : array_like of bool or float, optional
        It broadcasts to (..., queries, keys). Bools say which keys a query may see, and floats are added to
        the scores. A query that sees no key gives zeros.
    causal : bool
        If true, query `i` sees no key after key `i`. A mask applies as well.
    scale : float, optional
        The factor of the scores. It defaults to ``1 / sqrt(depth)``.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        It has the shape (..., queries, width).

    Examples
    --------
    >>> q = np.zeros((3, 1), np.float32)
    >>> fn.attention(q, q, [[3], [6], [9]], causal=True).ravel().round(4)
    array([3. , 4.5, 6. ], dtype=float32)
    """
    name = "attention"
    queries, keys, values = operand(name, "q", q), operand(name, "k", k), operand(name, "v", v)
    shape, causal = _checked_scores(queries, keys, values), flag(name, "causal", causal)
    scale = queries.shape[-1] ** -0.5 if scale is None else finite_number(name, "scale", scale)
    masking = None if mask is None else operand(name, "mask", mask)
    if masking is not None:
        if masking.dtype != bool and not is_float(masking.dtype):
            raise TypeError(f"{name}: mask must hold bools or floats, not {masking.dtype}")
        check_broadcast(name, "mask", masking, shape)
    if 0 in shape or not values.size:
        # Nothing is summed, but every input gets a gradient of zeros.
        scores = queries @ keys.mT if masking is None else queries @ keys.mT + masking
        return delivered(name, (scores @ values).astype(float_type(queries.dtype)), out)
    return delivered(name, call(ATTEND, (queries, keys, values, masking), AttendOptions(causal, scale)), out)
