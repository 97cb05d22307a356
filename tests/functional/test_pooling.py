"""Max and average pooling."""

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, assert_within, each_dtype, each_layout, normal
from cases import Case, each, each_isa

import fastnorm as fn

POOLS = [Case("max_pool2d"), Case("avg_pool2d"), Case("avg_pool2d", count_include_pad=False)]

GEOMETRIES = {
    "halving": ((2, 19, 9, 70), {"kernel_size": 2}),
    "overlapping": ((2, 5, 14, 37), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "uneven": (
        (1, 3, 11, 50),
        {"kernel_size": (2, 5), "stride": (1, 3), "padding": (1, 2), "ceil_mode": True},
    ),
    "small planes": ((3, 50, 6, 9), {"kernel_size": 3, "stride": 1, "padding": 1}),
    "much overlap": ((2, 150, 7, 70), {"kernel_size": (5, 7), "stride": (1, 2), "padding": (2, 3)}),
    "sparse": ((1, 2, 9, 200), {"kernel_size": 1, "stride": (4, 7)}),
    "global": ((2, 300, 7, 7), {"kernel_size": 7}),
    "large window": ((1, 3, 150, 170), {"kernel_size": (130, 70), "stride": (9, 40), "padding": (0, 30)}),
    "few outputs": ((1, 2, 5, 40), {"kernel_size": (5, 17), "stride": 11}),
    "window past the image": ((1, 2, 2, 3), {"kernel_size": 5, "padding": 2, "stride": 1}),
    "several blocks": ((1, 2, 3, 4500), {"kernel_size": 3, "stride": (1, 2), "padding": 1}),
    "stride past a block": ((1, 2, 2, 7000), {"kernel_size": 2, "stride": 3000}),
}


@each(POOLS)
@pytest.mark.parametrize(("shape", "options"), GEOMETRIES.values(), ids=GEOMETRIES)
@each_layout
def test_geometries_between_guards(case, shape, options, layout):
    for dtype in ("float16", "bfloat16", "float32", "float64"):
        case.but(**options).check_guarded(layout(normal(shape, np.dtype(dtype))))


@each(POOLS[:2])
@each_dtype
def test_every_length_between_guards(case, dtype):
    for length in range(1, 256):
        window = case.but(kernel_size=3, stride=1 + length // 2 % 2, padding=1)
        window.check_guarded(normal((1, 1, 2, length), dtype))
        window.but(channel_axis=-1).check_guarded(normal((1, 2, 2, length), dtype))
    for length in range(2, 70):
        halving = case.but(kernel_size=2, stride=2, padding=0, ceil_mode=length % 3 == 0)
        halving.check_guarded(normal((2, 2, 4 + length % 5, length), dtype))


@each(POOLS[:2])
@pytest.mark.parametrize("kernel_size", [2, 3, 7, (2, 70)], ids=str)
@each_layout
def test_nan_and_infinity_reach_only_their_windows(case, kernel_size, layout):
    x = normal((1, 4, 6, 150))
    x[0, 0, 0, 0] = x[0, 0, 3, 77] = x[0, 0, -1, -1] = np.nan
    x[0, 1, 2, 5], x[0, 2], x[0, 3, 1, 8:10] = np.inf, -np.inf, (np.inf, -np.inf)
    case.but(kernel_size=kernel_size, stride=2, padding=1).check(layout(x))
    if kernel_size == 2:
        case.but(kernel_size=2, stride=2, padding=0).check(layout(x))


def test_a_window_that_was_right_does_not_excuse_an_equal_one_of_another_type():
    x = normal((1, 1, 4, 4))
    for right, wrong in ((1, True), (2, 2.0), ((2, 1), (2, True))):
        fn.max_pool2d(x, right)
        with pytest.raises(TypeError, match="kernel_size must be an integer"):
            fn.max_pool2d(x, wrong)


@each_layout
def test_padding_never_wins_a_maximum(layout):
    x = layout(np.full((1, 3, 5, 5), -3e38, FLOAT32))
    for name in each_isa():
        assert_same_bits(fn.max_pool2d(x, 3, stride=1, padding=1), x, name)


@each_layout
def test_a_global_average_does_not_drift(layout):
    Case("avg_pool2d", kernel_size=700).check(layout(normal((1, 2, 700, 700)) * 0.01 + 100.1))


@each_dtype
@each_layout
@pytest.mark.parametrize("shape", [(2, 19, 6, 38), (3, 2, 2, 2), (1, 9, 5, 7), (2, 17, 4, 2, 18)])
def test_the_first_maximum_of_each_window_takes_the_gradient(dtype, layout, shape):
    x, rank = layout(normal(shape).round().astype(dtype)), len(shape) - 2
    halves = [length // 2 for length in shape[2:]]
    grad, exact, open_windows = normal((*shape[:2], *halves), dtype), np.zeros(shape), True
    corners = [
        (..., *(slice(at, 2 * half, 2) for at, half in zip(corner, halves)))
        for corner in np.ndindex((2,) * rank)
    ]
    for corner in corners:
        wins = open_windows & (x[corner] == np.max([x[corner] for corner in corners], 0))
        exact[corner], open_windows = np.where(wins, grad, 0), open_windows & ~wins
    for isa in each_isa():
        getattr(fn, f"max_pool{rank}d")(tensor := fn.Tensor(x, requires_grad=True), 2).backward(grad)
        assert_within(tensor.grad.numpy(), exact, 0, isa)
