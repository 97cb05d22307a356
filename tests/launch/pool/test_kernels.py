"""The kernels of pools and of their gradients, against a walk over the windows in float64."""

import numpy as np
import pytest
from cases import each_isa

import fastnorm as fn

WINDOWS = [(2, 2, 0), (3, 2, 1), (3, 1, 1), (4, 4, 0), (5, 3, 2), (1, 2, 0), (2, 1, 1)]
SHAPES = [(2, 3, 333), (1, 2, 8300), (1, 9, 5, 71), (2, 19, 6, 8), (1, 133, 5, 5), (1, 2, 5, 5, 37)]


def walk(x, grad, size, stride, padding, averages):
    """Returns the result and the gradient. The first of equal maxima wins."""
    result, dx = np.zeros(grad.shape), np.zeros(x.shape)
    for place in np.ndindex(grad.shape[2:]):
        starts = [index * stride - padding for index in place]
        window = ..., *(slice(max(start, 0), start + size) for start in starts)
        taps = x[window].reshape(*x.shape[:2], -1).astype(np.float64)
        if averages:
            shares = np.full(taps.shape, size ** -len(place))
        else:
            shares = np.arange(taps.shape[2]) == taps.argmax(2)[..., None]
        result[(..., *place)] = (taps * shares).sum(2)
        dx[window] += (shares * grad[(..., *place, None)]).reshape(x[window].shape)
    return result, dx


@pytest.mark.parametrize("kind", ["max", "avg"])
@pytest.mark.parametrize(("size", "stride", "padding"), WINDOWS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_results_and_gradients_with_ties(shape, size, stride, padding, kind):
    rng, pool = np.random.default_rng(0), getattr(fn, f"{kind}_pool{len(shape) - 2}d")
    x = rng.integers(-3, 3, shape).astype(np.float64)
    grad = rng.standard_normal(pool(x, size, stride=stride, padding=padding).shape)
    expected, dx = walk(x, grad, size, stride, padding, kind == "avg")
    channels_last = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    for name in each_isa():
        for dtype, bound in ((np.float64, 1e-12), (np.float32, 1e-5), (np.float16, 2e-2)):
            for array in (x, channels_last):
                leaf = fn.Tensor(array.astype(dtype), requires_grad=True)
                result = pool(leaf, size, stride=stride, padding=padding)
                result.backward(grad.astype(dtype))
                np.testing.assert_allclose(result.numpy(), expected, bound, bound, err_msg=name)
                np.testing.assert_allclose(np.asarray(leaf.grad), dx, bound, bound, err_msg=name)


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_window_without_a_largest_value_gives_its_gradient_to_the_first_tap(value):
    x = np.full((1, 1, 4, 70), value, np.float32)
    leaf = fn.Tensor(x, requires_grad=True)
    result = fn.max_pool2d(leaf, 3, stride=2, padding=1)
    grad = np.ones(result.shape, np.float32)
    result.backward(grad)
    np.testing.assert_array_equal(np.asarray(leaf.grad), walk(np.zeros_like(x), grad, 3, 2, 1, False)[1])


@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_nan_in_a_signal_reaches_just_its_windows(stride):
    x = np.zeros((1, 200, 200), np.float32)
    np.fill_diagonal(x[0], np.nan)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1)]), 3, 2)
    for name in each_isa():
        found = fn.max_pool1d(x, 3, stride=stride, padding=1)
        np.testing.assert_array_equal(found, windows[:, :, ::stride].max(-1), name)
