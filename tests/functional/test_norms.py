"""Every norm gives the oracle's answer on ordinary data, whatever the shape, axes and options."""

import itertools

import numpy as np
import pytest
from arrays import DTYPES, FLOAT32, LAYOUTS, assert_same_bits, each_dtype, each_layout, normal
from cases import GRADIENTS, NORMS, Case, each, each_arrangement, each_isa
from hypothesis import given
from hypothesis import strategies as st

import fastnorm as fn


@each(NORMS)
@each_dtype
@each_layout
def test_small_images(case, dtype, layout):
    for shape in [(1, 2, 1, 1), (3, 6, 5, 7), (2, 34, 4, 16), (2, 4, 17, 19)]:
        x = layout((normal(shape) * 3 + 2).astype(dtype))
        case.check(x)
        case.check(x, plain=True)


# Between them: planes of several items, several strips and parts, and folded rows with some left over.
@pytest.mark.parametrize(
    "shape", [(1, 2, 131, 257), (2, 1030, 3, 11), (2, 6, 61, 67), (1, 70, 33, 35)], ids=str
)
@each([*NORMS, *GRADIENTS])
@each_layout
def test_images_of_many_tiles(case, layout, shape):
    case.check(layout(normal(shape) + 0.5))


@each(case for case in NORMS if not case.is_over_axes)
@pytest.mark.parametrize("shape", [(9, 6), (3, 6, 21), (2, 6, 3, 4, 5)], ids=str)
@each_layout
def test_channel_norms_take_other_ranks(case, shape, layout):
    if case.function == "instance_norm" and len(shape) == 2:
        shape = (*shape, 1)
    case.check(layout(normal(shape)))


@pytest.mark.parametrize("num_groups", [1, 2, 3, 4, 6, 12, 36])
@each_layout
def test_any_number_of_groups(num_groups, layout):
    case, x = Case("group_norm", num_groups=num_groups), layout(normal((3, 36, 9, 31)))
    case.check(x)
    case.backward().check(x)


@pytest.mark.parametrize("function", ["layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"])
@each_layout
def test_any_axes(function, layout):
    x = layout(
        normal((3, 5, 5, 18))
    )  # equal lengths would hide a weight on the wrong axis from a shape check
    subsets = [axes for count in range(1, 5) for axes in itertools.combinations(range(4), count)]
    for axis in [*range(-4, 4), *subsets, (-1, -2), (2, 1), (3, 0, -3)]:
        case = Case(function, axis=axis)
        case.check(x)
        case.backward().check(x)


@each(case for case in NORMS if case.function != "channel_norm" and "rms" not in case.function)
@pytest.mark.parametrize("absent", ["weight", "bias"])
@each_layout
def test_weight_or_bias_alone(case, absent, layout):
    case.check(layout(normal((2, 6, 5, 37))), **{absent: None})


@each(case for case in [*NORMS, *GRADIENTS] if case.function != "channel_norm")
def test_eps_is_inside_the_root(case):
    case.check(normal((2, 6, 5, 7)), eps=0.75)


@each_arrangement
@each_dtype
def test_every_length_between_guards(arrangement, dtype):
    for rows in arrangement.rows_of_every_length(dtype):
        arrangement.case(rows).check_guarded(arrangement.place(rows))


@each_arrangement
def test_every_length_the_other_way(arrangement):
    across = arrangement.memory in ("columns", "last")
    values = normal((255, 3))
    for length in range(1, 256):
        rows = values[:length].T.copy() if across else values[:length]
        arrangement.case(rows).check_guarded(arrangement.place(rows))


@pytest.mark.parametrize("function", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize("axis", [-1, 1])
@each_dtype
def test_adding_a_residual_gives_the_bits_of_the_two_steps(function, axis, dtype):
    x, residual = normal((3, 20, 77), dtype), LAYOUTS["last"](normal((3, 20, 77), dtype, "residual"))
    for name in each_isa():
        output, total = getattr(fn, function)(x, residual, axis=axis)
        assert_same_bits(total, x + residual, name)
        assert_same_bits(output, getattr(fn, function.removeprefix("add_"))(total, axis=axis), name)


@each(case for case in [*NORMS, *GRADIENTS] if not case.function.startswith("batch_norm_"))
@pytest.mark.parametrize("shape", [(19, 6, 3, 37), (3, 4, 2, 20001)], ids=str)
@each_layout
def test_a_sample_does_not_depend_on_its_batch(case, shape, layout):
    x = layout(normal(shape))
    x[0] += 1e4  # its neighbour needs a second pass
    arguments = case.arguments(x)
    alone = {name: value[1:2] if np.ndim(value) == 4 else value for name, value in arguments.items()}
    for name in each_isa():
        assert_same_bits(case.run(alone)[0], case.run(arguments)[0][1:2], name)


@pytest.mark.parametrize("function", [fn.layer_norm, fn.rms_norm])
@pytest.mark.parametrize("length", [5, 256, 768, 40000])
def test_a_vector_is_normalized_like_a_row(function, length):
    x = normal((11, length))
    for name in each_isa():
        assert_same_bits(function(x[9]), function(x)[9], name)


@given(
    case=st.sampled_from([*NORMS, *GRADIENTS]),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 40).map(lambda n: 2 * n), *[st.integers(1, 24)] * 2),
    order=st.permutations(range(4)),
    dtype=st.sampled_from(DTYPES),
)
def test_random_shapes_in_any_memory_order(case, shape, order, dtype):
    x = normal(shape, dtype).transpose(order).copy().transpose(np.argsort(order))
    (case.but(eps=0.01) if case.is_backward else case).check(x)


def test_batch_norm_train_names_its_results():
    result = fn.batch_norm_train(np.array([[1], [2], [3], [4]], FLOAT32))
    assert result._fields == ("output", "mean", "var")
    assert (result.mean.tolist(), result.var.tolist()) == ([2.5], [1.25])
