"""The norms' gradients, for those who keep their own tape."""

# mypy cannot see that only arrays get past has_operand.
# mypy: disable-error-code="arg-type, return-value"

from __future__ import annotations

from fastnorm.launch.norm import batch_norms, group_norms, layer_norms
from fastnorm.launch.norm.layer_norms import Axes
from fastnorm.operand.calls import has_operand, without_gradient
from fastnorm.operand.hints import Array, Input


def layer_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array, Array]:
    """Return ``(dx, dweight, dbias)``, given the gradient `grad` of :func:`layer_norm`'s result.

    Examples
    --------
    >>> dx, dweight, dbias = fn.layer_norm_backward(np.float32([2, 3]), np.float32([-1, 1]))
    >>> dweight.round(3), dbias
    (array([-2.,  3.], dtype=float32), array([2., 3.], dtype=float32))
    """
    if has_operand(grad, x, weight, eps):
        return without_gradient(layer_norms.layer_norm_backward, locals())
    return layer_norms.layer_norm_backward(grad, x, weight, axis=axis, eps=eps)


def rms_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Return ``(dx, dweight)``, given the gradient `grad` of :func:`rms_norm`'s result.

    Examples
    --------
    >>> dx, dweight = fn.rms_norm_backward(np.float32([1, 1]), np.float32([-2, 2]))
    >>> dx.round(3)
    array([0.5, 0.5], dtype=float32)
    """
    if has_operand(grad, x, weight, eps):
        return without_gradient(layer_norms.rms_norm_backward, locals())
    return layer_norms.rms_norm_backward(grad, x, weight, axis=axis, eps=eps)


def group_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    num_groups: int,
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return ``(dx, dweight, dbias)`` for :func:`group_norm` without an activation.

    Examples
    --------
    >>> x = np.float32([[1, 3, 10, 30]])
    >>> fn.group_norm_backward(np.ones_like(x), x, 2)[1].round(3)
    array([-1.,  1., -1.,  1.], dtype=float32)
    """
    if has_operand(grad, x, weight, eps):
        return without_gradient(group_norms.group_norm_backward, locals())
    return group_norms.group_norm_backward(grad, x, num_groups, weight, eps=eps, channel_axis=channel_axis)


def instance_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return ``(dx, dweight, dbias)`` for :func:`instance_norm` without an activation.

    Examples
    --------
    >>> x = np.float32([[[1, 3], [30, 10]]])
    >>> fn.instance_norm_backward(np.ones_like(x), x)[2]
    array([2., 2.], dtype=float32)
    """
    if has_operand(grad, x, weight, eps):
        return without_gradient(group_norms.instance_norm_backward, locals())
    return group_norms.instance_norm_backward(grad, x, weight, eps=eps, channel_axis=channel_axis)


def batch_norm_backward(
    grad: Input[Array],
    x: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    weight: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    training: bool = True,
    channel_axis: int = 1,
) -> tuple[Array, Array, Array]:
    """Return ``(dx, dweight, dbias)`` for batch norm without an activation.

    With `training`, `mean` and `var` are those that :func:`batch_norm_train` returned, and `dx`
    includes their dependence on `x`; where their dtype cannot hold them well, `x` is measured again.
    Otherwise they are constants, as in :func:`batch_norm`.

    Examples
    --------
    >>> x = np.float32([[5, 8]])
    >>> fn.batch_norm_backward(np.ones_like(x), x, [1, 2], [4, 4], training=False)[0].round(3)
    array([[0.5, 0.5]], dtype=float32)
    """
    if has_operand(grad, x, mean, var, weight, eps):
        return without_gradient(batch_norms.batch_norm_backward, locals())
    return batch_norms.batch_norm_backward(
        grad, x, mean, var, weight, eps=eps, training=training, channel_axis=channel_axis
    )
