"""The backward functions, against float64 formulas and against differences of the forward functions."""

import numpy as np
import oracles
import pytest
from arrays import FLOAT32, FLOAT64, LAYOUTS, assert_within, each_dtype, each_layout, normal
from cases import ARRANGEMENTS, GRADIENTS, MEASURING_NORMS, Case, each, each_isa

import fastnorm as fn

each_arrangement = pytest.mark.parametrize(
    "arrangement", [a for a in ARRANGEMENTS if not a.function.startswith("add_")], ids=repr
)


@each(GRADIENTS)
@each_dtype
@each_layout
def test_against_the_formulas(case, dtype, layout):
    for shape in [(3, 6, 5, 7), (2, 34, 4, 16), (2, 4, 17, 19)]:
        x = layout((normal(shape) * 3 + 2).astype(dtype))
        case.check(x)
        case.check(x, plain=True)


@each([*MEASURING_NORMS, Case("batch_norm")])
@each_layout
def test_against_finite_differences(case, layout):
    x, step = layout(normal((2, 4, 3, 5), FLOAT64)), 1e-6
    grad, arguments = normal(x.shape, FLOAT64, "grad"), case.arguments(x)
    backward = case.backward().but(training=False) if case.function == "batch_norm" else case.backward()
    shared = {name: value for name, value in arguments.items() if name != "bias"}
    gradients = backward.run(backward.arguments(x) | shared | {"grad": grad})

    def loss(name, index, change):
        moved = np.copy(arguments[name])
        moved[index] += change
        return (case.run(arguments | {name: moved})[0] * grad).sum()

    for name, gradient in zip(("x", "weight", "bias"), gradients):
        slopes = [
            (loss(name, at, step) - loss(name, at, -step)) / (2 * step) for at in np.ndindex(gradient.shape)
        ]
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=1e-6, atol=1e-6, err_msg=name)


@each_arrangement
@each_dtype
def test_every_length_between_guards(arrangement, dtype):
    for rows in arrangement.rows_of_every_length(dtype):
        # A larger eps keeps groups of two or three values well conditioned.
        arrangement.case(rows).backward().but(eps=0.1).check_guarded(arrangement.place(rows))


@each_arrangement
@pytest.mark.parametrize("shape", [(3, 40002), (9001, 12)], ids=str)
def test_long_groups_and_many_groups(arrangement, shape):
    rows = normal(shape)
    arrangement.case(rows).backward().check(arrangement.place(rows))


@pytest.mark.parametrize(
    "arrangement", [a for a in ARRANGEMENTS if not a.function.startswith(("add_", "batch"))], ids=repr
)
@pytest.mark.parametrize(
    ("dtype", "mean", "spread", "slope"),
    [
        (FLOAT32, 1e6, 1, 1),
        (FLOAT32, 0, 1e25, 1),
        (FLOAT64, 0, 1e200, 1),
        # The products of x and the gradient overflow, and vanish.
        (FLOAT32, 0, 1e16, 1e24),
        (FLOAT32, 0, 1e-14, 1e-31),
    ],
    ids=str,
)
def test_hard_inputs(arrangement, dtype, mean, spread, slope):
    rows = (normal((3, 778), FLOAT64) * spread + mean).astype(dtype)
    case = arrangement.case(rows).backward().but(eps=min(1e-5, spread) ** 2)
    arguments = case.arguments(arrangement.place(rows))
    arguments["grad"] = arguments["grad"] * dtype.type(slope)
    expected = case.run(arguments, oracles)
    for name in each_isa():
        for gradient, exact in zip(case.run(arguments), expected, strict=True):
            assert_within(gradient, exact, (1e-5 if dtype == FLOAT32 else 1e-12) * np.abs(exact).max(), name)


def test_one_large_value():
    x = np.array([[1e6]], FLOAT32)
    for name in each_isa():
        dx, dweight, dbias = fn.layer_norm_backward(np.ones_like(x), x, [2])
        assert (dx.tolist(), dweight.tolist(), dbias.tolist()) == ([[0]], [0], [1]), name


@each(GRADIENTS)
@each_layout
def test_the_gradient_may_have_any_layout(case, layout):
    x, grad = layout(normal((2, 6, 5, 7))), normal((2, 6, 5, 7), seed="grad")
    others = [np.asfortranarray(grad), np.broadcast_to(grad[:1, :, :1], grad.shape), grad.astype(FLOAT64)]
    for arranged in [*(arrange(grad) for arrange in LAYOUTS.values()), *others]:
        case.check(x, grad=arranged)
