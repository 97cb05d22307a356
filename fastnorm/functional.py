"""The public functions. Arrays go straight to their Jobs; Tensors and traced values go to an operator."""

# mypy cannot see that only arrays get past has_operand.
# mypy: disable-error-code="arg-type, return-value"

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import Pair
from fastnorm.jobs import batch_norms, convolution, group_norms, layer_norms, pooling
from fastnorm.jobs import resize as resizing
from fastnorm.jobs.batch_norms import BatchNormResult
from fastnorm.jobs.layer_norms import Axes
from fastnorm.jobs.resize import Scale
from fastnorm.operand.calls import has_operand, on_operands, running_update, without_gradient
from fastnorm.operand.hints import Array, Input


def layer_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean) / sqrt(var + eps) * weight + bias``, with the statistics taken over `axis`.

    `weight` and `bias` have the shape of the normalized axes, in ascending order.

    Examples
    --------
    >>> fn.layer_norm(np.float32([1e20, -1e20, 1e20, -1e20])).round(4)
    array([ 1., -1.,  1., -1.], dtype=float32)
    """
    if has_operand(x, weight, bias, eps, out):
        return on_operands(layer_norms.layer_norm, locals())
    return layer_norms.layer_norm(x, weight, bias, axis=axis, eps=eps, out=out)


def rms_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``x / sqrt(mean(x ** 2) + eps) * weight``, with the mean taken over `axis`.

    Examples
    --------
    >>> fn.rms_norm(np.float16([300, -300]))
    array([ 1., -1.], dtype=float16)
    """
    if has_operand(x, weight, eps, out):
        return on_operands(layer_norms.rms_norm, locals())
    return layer_norms.rms_norm(x, weight, axis=axis, eps=eps, out=out)


def add_layer_norm(
    x: Input[Array],
    residual: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Return ``(layer_norm(x + residual), x + residual)`` in one pass. `residual` has the shape of `x`.

    Examples
    --------
    >>> normalized, total = fn.add_layer_norm(np.float32([1, 2]), np.float32([0, 3]))
    >>> normalized.round(4), total
    (array([-1.,  1.], dtype=float32), array([1., 5.], dtype=float32))
    """
    if has_operand(x, residual, weight, bias, eps):
        return on_operands(layer_norms.add_layer_norm, locals())
    return layer_norms.add_layer_norm(x, residual, weight, bias, axis=axis, eps=eps)


def add_rms_norm(
    x: Input[Array],
    residual: Input[Array],
    weight: Input[Array] | None = None,
    *,
    axis: Axes = -1,
    eps: float = 1e-5,
) -> tuple[Array, Array]:
    """Return ``(rms_norm(x + residual), x + residual)`` in one pass. `residual` has the shape of `x`.

    Examples
    --------
    >>> normalized, total = fn.add_rms_norm(np.float32([1, -2]), np.float32([2, -1]))
    >>> normalized.round(4), total
    (array([ 1., -1.], dtype=float32), array([ 3., -3.], dtype=float32))
    """
    if has_operand(x, residual, weight, eps):
        return on_operands(layer_norms.add_rms_norm, locals())
    return layer_norms.add_rms_norm(x, residual, weight, axis=axis, eps=eps)


def group_norm(
    x: Input[Array],
    num_groups: int,
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Normalize each sample's channels in `num_groups` equal groups. `x` has rank 2 or more.

    Examples
    --------
    >>> fn.group_norm(np.float32([[1, 3, 10, 30]]), 2, activation="relu").round(4)
    array([[0., 1., 0., 1.]], dtype=float32)
    """
    if has_operand(x, weight, bias, eps, negative_slope, out):
        return on_operands(group_norms.group_norm, locals())
    return group_norms.group_norm(
        x,
        num_groups,
        weight,
        bias,
        eps=eps,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


def instance_norm(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Normalize each channel of each sample on its own. `x` has rank 3 or more.

    Examples
    --------
    >>> fn.instance_norm(np.float32([[[1, 3], [30, 10]]])).round(4)
    array([[[-1.,  1.],
            [ 1., -1.]]], dtype=float32)
    """
    if has_operand(x, weight, bias, eps, negative_slope, out):
        return on_operands(group_norms.instance_norm, locals())
    return group_norms.instance_norm(
        x,
        weight,
        bias,
        eps=eps,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


def batch_norm(
    x: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean[c]) / sqrt(var[c] + eps) * weight[c] + bias[c]``. `x` has rank 2 or more.

    Examples
    --------
    >>> fn.batch_norm(np.float32([[5, 8]]), mean=[1, 2], var=[4, 4]).round(4)
    array([[2., 3.]], dtype=float32)
    """
    if has_operand(x, mean, var, weight, bias, eps, negative_slope, out):
        return on_operands(batch_norms.batch_norm, locals())
    return batch_norms.batch_norm(
        x,
        mean,
        var,
        weight,
        bias,
        eps=eps,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


def batch_norm_train(
    x: Input[Array],
    weight: Input[Array] | None = None,
    bias: Input[Array] | None = None,
    *,
    eps: float = 1e-5,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> BatchNormResult[Array]:
    """Normalize each channel by the batch's own statistics.

    Returns
    -------
    output, mean, var
        A named tuple. `var` is the population variance. Both statistics are float32, or float64
        for float64 input.

    Examples
    --------
    >>> result = fn.batch_norm_train(np.float32([[1], [2], [3], [4]]))
    >>> result.mean, result.var
    (array([2.5], dtype=float32), array([1.25], dtype=float32))
    """
    if has_operand(x, weight, bias, eps, negative_slope, out):
        return BatchNormResult._make(on_operands(batch_norms.batch_norm_train, locals()))
    return batch_norms.batch_norm_train(
        x,
        weight,
        bias,
        eps=eps,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


def update_running_stats(
    running_mean: Input[Array],
    running_var: Input[Array],
    mean: Input[Array],
    var: Input[Array],
    *,
    momentum: float = 0.1,
    count: int | None = None,
) -> tuple[Array, Array]:
    """Return the new running ``(mean, var)``: ``(1 - momentum) * old + momentum * new``.

    With `count`, the number of values in a channel, `var` is first made unbiased, as in PyTorch.

    Examples
    --------
    >>> fn.update_running_stats([0.0], [1.0], [2.5], [1.25], count=4)
    (array([0.25]), array([1.06666667]))
    """
    if has_operand(running_mean, running_var, mean, var, momentum):
        return running_update(locals())
    return batch_norms.update_running_stats(
        running_mean, running_var, mean, var, momentum=momentum, count=count
    )


def channel_norm(
    x: Input[Array],
    mean: Input[Array],
    divisor: Input[Array],
    weight: Input[Array],
    bias: Input[Array],
    *,
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Return ``(x - mean[c]) / divisor[c] * weight[c] + bias[c]``, bit for bit as NumPy gives it.

    Examples
    --------
    >>> x = np.float32([[1, 2], [5, 8]])
    >>> fn.channel_norm(x, [3, 4], [2, 2], [1, 1], [0, 0], activation="relu", out=x)
    array([[0., 0.],
           [1., 2.]], dtype=float32)
    """
    if has_operand(x, mean, divisor, weight, bias, negative_slope, out):
        return on_operands(batch_norms.channel_norm, locals())
    return batch_norms.channel_norm(
        x,
        mean,
        divisor,
        weight,
        bias,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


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


def conv2d(
    x: Input[Array],
    weight: Input[Array],
    bias: Input[Array] | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Convolve a batch of images, as PyTorch's ``conv2d`` does.

    Each call prepares the filters again; :class:`PreparedConv2d` does so once.

    Parameters
    ----------
    weight
        Of shape (out, in / groups, height, width), whatever `channel_axis` is.
    padding
        Zeros on each side: a number, a pair, ``"same"`` or ``"valid"``.
    algorithm
        ``"winograd"`` needs 3x3 filters, stride, dilation and groups of 1, and input that is not
        float64. It spreads a NaN or an infinity over a tile of up to 6x6 outputs; ``"direct"`` does
        not. ``"auto"`` takes the faster.
    precision
        With ``"high"``, each output is a plain sum of its own products, so Winograd's method is not used.
        With ``"fast"``, float32 input is multiplied as 16-bit integers where that is quicker.
        See :doc:`accuracy`.

    Examples
    --------
    >>> fn.conv2d(np.ones((1, 1, 2, 3), np.float32), np.ones((1, 1, 3, 3)), padding=1)
    array([[[[4., 6., 4.],
             [4., 6., 4.]]]], dtype=float32)
    """
    if has_operand(x, weight, bias, stride, padding, dilation, negative_slope, out):
        return on_operands(convolution.conv2d, locals())
    return convolution.conv2d(
        x,
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        algorithm=algorithm,
        precision=precision,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
        out=out,
    )


def resize(
    x: Input[Array],
    size: int | Pair | None = None,
    *,
    scale: Scale | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Resize a batch of images to `size` (height, width), or by `scale`, as PyTorch's ``interpolate`` does.

    `mode` is ``"bilinear"`` or ``"nearest"``. There is no antialiasing.

    Examples
    --------
    >>> fn.resize(np.float32([[[[0, 4]]]]), (1, 5), align_corners=True)
    array([[[[0., 1., 2., 3., 4.]]]], dtype=float32)
    """
    if has_operand(x, size, scale, out):
        return on_operands(resizing.resize, locals())
    return resizing.resize(
        x, size, scale=scale, mode=mode, align_corners=align_corners, channel_axis=channel_axis, out=out
    )


def max_pool2d(
    x: Input[Array],
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Take the maximum of each window; a NaN in it gives NaN. `stride` defaults to `kernel_size`.

    Examples
    --------
    >>> fn.max_pool2d(np.float32([[[[1, 2, 3], [4, 5, 6]]]]), 2, ceil_mode=True)
    array([[[[5., 6.]]]], dtype=float32)
    """
    if has_operand(x, kernel_size, stride, padding, out):
        return on_operands(pooling.max_pool2d, locals())
    return pooling.max_pool2d(
        x,
        kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        channel_axis=channel_axis,
        out=out,
    )


def avg_pool2d(
    x: Input[Array],
    kernel_size: int | Pair,
    *,
    stride: int | Pair | None = None,
    padding: int | Pair = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Take the mean of each window, counting padding as zeros if `count_include_pad`.

    Examples
    --------
    >>> fn.avg_pool2d(np.float32([[[[1, 2], [3, 6]]]]), 2)
    array([[[[3.]]]], dtype=float32)
    """
    if has_operand(x, kernel_size, stride, padding, out):
        return on_operands(pooling.avg_pool2d, locals())
    return pooling.avg_pool2d(
        x,
        kernel_size,
        stride=stride,
        padding=padding,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        channel_axis=channel_axis,
        out=out,
    )
