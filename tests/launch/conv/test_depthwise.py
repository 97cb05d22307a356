"""Depthwise convolution of signals, and the gradient of depthwise filters."""

import numpy as np
import pytest
import window_oracles
from arrays import assert_same_bits, assert_within, each_dtype, each_layout, normal
from cases import Case, each_isa

import fastnorm as fn
from fastnorm.launch.conv.filter_gradient import filter_gradient
from fastnorm.launch.conv.geometry import geometry_of


@pytest.mark.parametrize("width", [5, 17, 33, 70, 2100])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_a_single_row(width, stride):
    case = Case("conv2d", outputs=3, groups=3, kernel=(1, 5), stride=stride, padding=(0, 2))
    case.check_guarded(normal((2, 3, 1, width)))


def exact_gradient(grad, x, sizes, stride, padding, dilation):
    """Each tap's gradient is the dot product with a convolution by that tap alone."""
    channels, rank = x.shape[1], len(sizes)
    result = np.zeros((channels, 1, *sizes))
    for tap in np.ndindex(*sizes):
        weight = np.zeros(result.shape)
        weight[(..., *tap)] = 1
        options = [(value,) * rank for value in (stride, padding, dilation)]
        shifted = window_oracles.conv(x.astype(float), weight, None, *options, channels)
        result[(slice(None), 0, *tap)] = (shifted * grad.astype(float)).sum((0, *range(2, x.ndim)))
    return result


@pytest.mark.parametrize(
    ("shape", "sizes", "stride", "padding", "dilation"),
    [
        ((2, 3, 70, 37), (3, 3), 1, 1, 1),
        ((1, 19, 9, 14), (5, 2), 2, 3, 1),
        ((2, 2, 1, 1100), (1, 4), 1, 0, 3),
        ((1, 2, 20, 41), (2, 3), 3, 1, 2),
        ((2, 3, 4, 5, 11), (3, 2, 2), 2, 1, 1),
    ],
    ids=str,
)
@each_dtype
@each_layout
def test_the_filters_gradient(shape, sizes, stride, padding, dilation, dtype, layout):
    geometry = geometry_of("conv", (shape[1], 1, *sizes), stride, padding, dilation, shape[1], len(sizes))
    x, grad = layout(normal(shape, dtype)), normal(geometry.output_shape("conv", shape), dtype, "gradient")
    exact = exact_gradient(grad, x, sizes, stride, padding, dilation)
    for name in each_isa():
        assert_within(filter_gradient(grad, x, geometry, False), exact, 2e-6 * abs(exact).max(), name)


def test_the_gradient_has_the_same_bits_on_any_number_of_threads():
    x, grad = normal((3, 5, 120, 130)), normal((3, 5, 120, 130), seed="gradient")
    geometry = geometry_of("conv", (5, 1, 3, 3), padding=1, groups=5)
    fn.set_num_threads(1)
    alone = filter_gradient(grad, x, geometry, False)
    fn.set_num_threads(7)
    assert_same_bits(filter_gradient(grad, x, geometry, False), alone)
