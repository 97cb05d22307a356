"""Resize of signals and volumes, bicubic, and antialiasing."""

import numpy as np
import oracles
import pytest
from arrays import DTYPES, FLOAT32, FLOAT64, LAYOUTS, assert_same_bits, channels_last, each_layout, normal
from cases import Case, each_isa
from hypothesis import given, settings
from hypothesis import strategies as st

import fastnorm as fn

LINEAR = {1: "linear", 2: "bilinear", 3: "trilinear"}


@st.composite
def calls(draw):
    rank = draw(st.integers(1, 3))
    lengths = st.lists(st.integers(1, (150, 50, 19)[rank - 1]), min_size=rank, max_size=rank)
    shape = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 4, 5, 16, 37, 70])), *draw(lengths)
    options = {"mode": draw(st.sampled_from([LINEAR[rank], "bicubic" if rank == 2 else "nearest"]))}
    if options["mode"] != "nearest":
        options |= {"align_corners": draw(st.booleans()), "antialias": rank == 2 and draw(st.booleans())}
    return shape, options | {"size": tuple(draw(lengths))}


@settings(max_examples=120)
@given(call=calls(), dtype=st.sampled_from(DTYPES), layout=st.sampled_from(list(LAYOUTS.values())))
def test_random_sizes(call, dtype, layout):
    shape, options = call
    Case("resize", **options).check_guarded(layout(normal(shape, dtype)))


@settings(max_examples=80)
@given(call=calls(), layout=st.sampled_from(list(LAYOUTS.values())))
def test_the_gradient_is_the_transpose(call, layout):
    shape, options = call
    x, grad = normal(shape), layout(normal((*shape[:2], *options["size"]), seed="grad"))
    terms = oracles.resize(x, **options) * grad
    for name in each_isa():
        leaf = fn.Tensor(layout(x), requires_grad=True)
        fn.resize(leaf, **options).backward(grad)
        error = (np.asarray(leaf.grad, FLOAT64) * x).sum() - terms.sum()
        assert abs(error) < 1e-5 * (1 + np.linalg.norm(terms)), name


@pytest.mark.parametrize("size", [3, 1700, 5000, 13001, 200_000])
@pytest.mark.parametrize("mode", ["linear", "nearest"])
@each_layout
def test_a_few_long_signals_get_the_gradient_of_many(size, mode, layout):
    grad = normal((1, 2, size))
    few, many = (fn.Tensor(layout(normal((count, 2, 5000))), requires_grad=True) for count in (1, 7))
    fn.resize(few, size, mode=mode).backward(layout(grad))
    fn.resize(many, size, mode=mode).backward(grad.repeat(7, 0))
    np.testing.assert_allclose(few.grad.numpy(), many.grad.numpy()[:1], atol=1e-5)


LARGE = [
    ((1, 2, 300, 4000), {"size": (37, 1900), "antialias": True}),
    ((1, 3, 3000, 9), {"size": (2, 5), "antialias": True, "mode": "bicubic"}),
    ((1, 40, 70, 300), {"size": (9, 110), "mode": "bicubic"}),
    ((1, 1100, 2, 3, 4), {"scale": 2, "mode": "trilinear"}),
    ((1, 8, 9, 40, 50), {"scale": (2.3, 0.4, 1.7), "mode": "trilinear"}),
    ((2, 20, 5000), {"scale": 1.37, "mode": "linear"}),
]


@pytest.mark.parametrize(("shape", "options"), LARGE, ids=str)
def test_many_tasks_give_the_same_bits_in_any_layout_on_any_threads(shape, options):
    x = normal(shape)
    Case("resize", **options).check(x)
    found = []
    for threads, layout in ((1, np.asarray), (7, np.asarray), (3, channels_last)):
        fn.set_num_threads(threads)
        leaf = fn.Tensor(layout(x), requires_grad=True)
        y = fn.resize(leaf, **options)
        y.backward(layout(normal(y.shape)))
        found.append((np.asarray(y.detach()), np.asarray(leaf.grad)))
    for rerun in found[1:]:
        assert_same_bits(rerun[0], found[0][0])
        assert_same_bits(rerun[1], found[0][1])


@each_layout
def test_nearest_copies_infinities_and_signed_zeros(layout):
    x = layout(normal((1, 6, 2, 3, 5)))
    x[0, :3, 1, 1, 2] = np.inf, -0.0, np.nan
    assert_same_bits(fn.resize(x, scale=2, mode="nearest"), x.repeat(2, 2).repeat(2, 3).repeat(2, 4))


@each_layout
def test_a_nan_stays_under_its_filter(layout):
    x = layout(np.ones((1, 5, 40, 40), FLOAT32))
    x[0, 1, 21, 21] = np.nan
    expected = np.ones((1, 5, 10, 10), FLOAT32)
    expected[0, 1, 4:6, 4:6] = np.nan
    np.testing.assert_array_equal(fn.resize(x, 10, antialias=True), expected)


def test_a_volume_is_written_into_its_part_of_a_concatenation():
    x, joined = normal((1, 3, 4, 5, 20)), np.zeros((1, 6, 8, 10, 33), FLOAT32)
    fn.resize(x, scale=2, mode="trilinear", channel_axis=-1, out=joined[..., 5:25])
    assert_same_bits(joined[..., 5:25], fn.resize(x, scale=2, mode="trilinear", channel_axis=-1))
    assert not joined[..., :5].any() and not joined[..., 25:].any()


@pytest.mark.parametrize(("shape", "mode"), [((2, 9, 30), "linear"), ((2, 9, 3, 4, 5), "trilinear")])
@each_layout
def test_what_follows_in_a_plan_is_applied(shape, mode, layout):
    def function(x, gain):
        return np.maximum(fn.resize(x, scale=2, mode=mode) * gain, 0)

    x, gain = layout(normal(shape)), normal((9, *[1] * (len(shape) - 2)))
    assert_same_bits(fn.compile(function)(x, gain), function(x, gain))


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ((1, 2, 3, 4, 5), {}, "use mode 'trilinear'"),
        ((1, 2, 3, 4), {"mode": "linear"}, "use mode 'bilinear'"),
        ((1, 2, 3, 4), {"mode": "nearest", "antialias": True}, "antialias needs"),
        ((1, 2, 3, 4, 5), {"mode": "trilinear"}, "one number or three"),
    ],
)
def test_refusals(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fn.resize(normal(shape), (4, 4), **options)
