"""Convolution of every geometry, and PreparedConv2d."""

import itertools
import pickle

import numpy as np
import oracles
import pytest
from arrays import DTYPES, FLOAT32, FLOAT64, LAYOUTS, assert_same_bits, each_dtype, each_layout, normal
from cases import CONVOLUTIONS, Case, each, each_isa
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import fastnorm as fn

GEOMETRIES = {
    "stem": ((1, 3, 45, 47), {"kernel": (7, 7), "outputs": 64, "stride": 2, "padding": 3}),
    "one channel": ((2, 1, 9, 40), {"kernel": (5, 5), "outputs": 1, "padding": 2}),
    "pointwise": ((2, 70, 9, 11), {"kernel": (1, 1), "outputs": 150}),
    "pointwise strided": ((2, 33, 9, 12), {"kernel": (1, 1), "outputs": 17, "stride": 2}),
    "pointwise padded": ((1, 5, 4, 4), {"kernel": (1, 1), "padding": 2}),
    "deep": ((1, 520, 5, 6), {"outputs": 19, "padding": 1, "algorithm": "direct"}),
    "wide": ((1, 4, 3, 611), {"outputs": 5, "padding": 1, "algorithm": "direct"}),
    "tall": ((1, 4, 611, 1), {"kernel": (5, 1), "padding": (2, 0)}),
    "strided": ((2, 18, 15, 16), {"outputs": 35, "stride": 2, "padding": 1}),
    "stride past the kernel": ((1, 3, 20, 90), {"kernel": (2, 2), "stride": (3, 5)}),
    "patches": ((1, 3, 32, 48), {"kernel": (16, 16), "outputs": 20, "stride": 16}),
    "dilated": ((1, 8, 20, 21), {"dilation": (2, 3), "padding": (2, 3)}),
    "dilated past the image": ((1, 4, 6, 7), {"dilation": 24, "padding": 24}),
    "padding past the kernel": ((1, 4, 3, 2), {"padding": (4, 6)}),
    "kernel as large as the image": ((3, 6, 7, 9), {"kernel": (7, 9), "padding": "valid"}),
    "same, even kernel": ((1, 4, 8, 9), {"kernel": (2, 4), "padding": "same"}),
    "same, dilated": ((1, 4, 8, 9), {"kernel": (4, 3), "dilation": (3, 2), "padding": "same"}),
    "same, 3x3": ((1, 16, 12, 13), {"padding": "same"}),
    "grouped": ((2, 12, 9, 10), {"outputs": 51, "groups": 3, "padding": 1}),
    "groups of 4": ((2, 84, 5, 53), {"outputs": 84, "groups": 21, "padding": 1}),
    "groups of 8": ((1, 24, 9, 14), {"outputs": 24, "groups": 3, "stride": 2, "padding": (1, 4)}),
    "groups of 8, dilated": ((1, 80, 7, 9), {"kernel": (2, 5), "outputs": 80, "groups": 10, "dilation": 2}),
    "groups of 4, dilated": ((1, 80, 7, 9), {"kernel": (2, 5), "outputs": 80, "groups": 20, "dilation": 2}),
    "depthwise": ((2, 37, 14, 35), {"groups": 37, "padding": 1}),
    "depthwise strided": ((1, 20, 15, 67), {"kernel": (5, 5), "groups": 20, "stride": 2, "padding": 2}),
    "depthwise dilated": ((1, 3, 19, 23), {"kernel": (3, 7), "groups": 3, "dilation": 2, "stride": (1, 3)}),
    "depthwise same": ((1, 17, 6, 6), {"kernel": (4, 2), "groups": 17, "padding": "same"}),
    "depthwise wide": ((1, 2, 3, 2500), {"groups": 2, "padding": 1}),
    "depthwise deep": ((1, 530, 4, 5), {"groups": 530, "padding": 1}),
    "depthwise with a multiplier": ((1, 5, 9, 9), {"outputs": 15, "groups": 5}),
}


@pytest.mark.parametrize(("shape", "options"), GEOMETRIES.values(), ids=GEOMETRIES)
@each_dtype
@each_layout
def test_geometries_between_guards(shape, options, dtype, layout):
    Case("conv2d", **options).check_guarded(layout(normal(shape, dtype)))


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=150)
@given(
    size=pairs(1, 24),
    depths=pairs(1, 20) | st.just((1, 1)),
    options=st.fixed_dictionaries(
        {
            "kernel": pairs(1, 5),
            "stride": pairs(1, 3),
            "padding": pairs(0, 3),
            "dilation": pairs(1, 2),
            "groups": st.integers(1, 4),
        }
    ),
    dtype=st.sampled_from(DTYPES),
    layout=st.sampled_from(list(LAYOUTS)),
    plain=st.booleans(),
)
def test_random_geometries(size, depths, options, dtype, layout, plain):
    reach = np.multiply(options["dilation"], np.subtract(options["kernel"], 1))
    assume(np.all(reach < np.add(size, np.multiply(2, options["padding"]))))
    x = LAYOUTS[layout](normal((2, depths[0] * options["groups"], *size), dtype))
    Case("conv2d", outputs=depths[1] * options["groups"], **options).check(x, plain)


@pytest.mark.parametrize("algorithm", ["direct", "winograd"])
@each_layout
def test_every_width_and_depth_between_guards(algorithm, layout):
    case = Case("conv2d", padding=1, algorithm=algorithm)
    for length in range(1, 256):
        case.check_guarded(layout(normal((1, 2, 2, length))))
        case.but(outputs=1 + length % 3).check_guarded(layout(normal((1, length, 2, 3))))
        case.but(outputs=length).check_guarded(layout(normal((1, 2, 2, 3))))


@each_layout
def test_every_depthwise_width_and_depth_between_guards(layout):
    for length in range(1, 256):
        for shape in [(1, 2, 2, length), (1, length, 2, 3)]:
            Case("conv2d", padding=1, groups=shape[1]).check_guarded(layout(normal(shape)))


@each([*CONVOLUTIONS, Case("conv2d", algorithm="winograd"), Case("conv2d", groups=6)])
def test_weights_that_are_a_slice_of_a_larger_array(case):
    arguments = case.arguments(normal((1, 6, 9, 10)))
    larger = np.pad(arguments["weight"], 1, constant_values=np.nan)
    views = [larger[1:-1, 1:-1, 1:-1, 1:-1], np.asfortranarray(arguments["weight"])]
    for weight in views:
        sliced = {"weight": weight, "bias": arguments["bias"].repeat(2)[::2]}
        assert_same_bits(case.run(arguments | sliced)[0], case.run(arguments)[0])


@each_layout
def test_direct_keeps_a_nan_to_its_window(layout):
    x = normal((1, 4, 12, 12))
    x[0, 1, 5, 6] = np.nan
    Case("conv2d", padding=1, algorithm="direct", activation="relu").check(layout(x))


def prepare(case, x):
    arguments = case.arguments(x)
    return fn.PreparedConv2d(**{name: value for name, value in arguments.items() if name != "x"}), arguments


PREPARED = [*CONVOLUTIONS, Case("conv2d", padding=1, groups=18)]


@each(PREPARED)
def test_one_prepared_convolution_serves_any_input(case):
    case = case.but(activation="silu")
    conv, arguments = prepare(case, normal((1, 18, 5, 5)))
    for name in each_isa():
        for dtype in DTYPES:
            for x in (normal((1, 18, 5, 5), dtype), LAYOUTS["last"](normal((2, 18, 40, 33), dtype))):
                assert_same_bits(conv(x), fn.conv2d(**arguments | {"x": x}), name)


@each(PREPARED)
@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_preparing_takes_a_copy_of_the_parameters(case, dtype):
    x = normal((1, 18, 9, 9), dtype)
    conv, arguments = prepare(case, x)
    expected = fn.conv2d(**arguments)
    arguments["weight"][...] = arguments["bias"][...] = 0
    assert_same_bits(conv(x), expected)


@each(PREPARED)
def test_a_pickled_convolution_works_on_any_instruction_set(case):
    x = normal((1, 18, 20, 20))
    conv, arguments = prepare(case.but(activation="leaky_relu", negative_slope=0.3), x)
    conv(x)
    pickled = pickle.dumps(conv)
    for name in each_isa():
        assert_same_bits(pickle.loads(pickled)(x), fn.conv2d(**arguments), name)


@each(PREPARED)
@each_dtype
@each_layout
def test_the_residual_is_added_before_the_activation(case, dtype, layout):
    x, case = layout(normal((2, 18, 11, 21), dtype)), case.but(activation="relu")
    conv, arguments = prepare(case, x)
    values = normal(oracles.conv2d(**arguments).shape, dtype, "residual")
    verify = case.expect(arguments | {"residual": values})
    for _ in each_isa():
        for arrange in (*LAYOUTS.values(), np.asfortranarray):
            residual = np.copy(arrange(values))
            verify([conv(x, residual=residual)])
            assert_same_bits(residual, values)
            assert conv(x, residual=residual, out=residual) is residual
            verify([residual])


@each(case for case in PREPARED if "stride" not in case.options)
@each_layout
def test_a_residual_that_overlaps_the_input_or_output(case, layout):
    memory = layout(normal((3, 18, 30, 30)))
    x = np.copy(memory[:2])
    conv, _ = prepare(case, x)
    expected = conv(x, residual=np.copy(x))
    assert_same_bits(conv(x, residual=memory[:2], out=memory[1:]), expected)
    assert_same_bits(conv(x, residual=x, out=x), expected)


@pytest.mark.parametrize(
    "residual", [np.zeros((1, 6, 5, 4), FLOAT32), np.zeros((1, 6, 5, 5), complex)], ids=["shape", "dtype"]
)
def test_a_bad_residual_is_refused(residual):
    x = normal((1, 6, 5, 5))
    conv, _ = prepare(CONVOLUTIONS[0], x)
    with pytest.raises((ValueError, TypeError), match=r"^(PreparedConv2d|conv2d)\b.*residual"):
        conv(x, residual=residual)


@pytest.mark.parametrize(
    "options",
    [
        {"stride": 0},
        {"groups": 4},
        {"bias": [1]},
        {"activation": "tanh"},
        {"algorithm": "winograd", "stride": 2},
    ],
    ids=str,
)
def test_bad_options_are_refused_when_preparing(options):
    with pytest.raises(ValueError, match=rf"^(PreparedConv2d|conv2d)\b.*{next(iter(options))}"):
        fn.PreparedConv2d(normal((6, 6, 3, 3)), **options)


@pytest.mark.parametrize("width", [3, 5, 7])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_runs_of_pixels(width, stride):
    rng = np.random.default_rng(width + stride)
    for channels, pixels, padding in (
        (3, 1, width // 2),
        (16, 29, 0),
        (37, 15, 1),
        (150, 9, 40),
        (129, 57, 3),
    ):
        options = {"kernel": (int(rng.integers(1, 6)), width), "dilation": (int(rng.integers(1, 3)), 1)}
        case = Case("conv2d", groups=channels, stride=(2, stride), padding=(4, padding), **options)
        case.check_guarded(LAYOUTS["last"](normal((2, channels, 5, pixels))))


@pytest.mark.parametrize("activation", [None, "relu", "silu"])
@pytest.mark.parametrize(("width", "stride"), [(3, 1), (7, 1), (5, 2)])
def test_depthwise_runs_of_whole_vectors_beyond_the_cache(width, stride, activation):
    case = Case("conv2d", kernel=(width, width), groups=144, stride=stride, padding=1, activation=activation)
    case.check_guarded(LAYOUTS["last"](normal((1, 144, 9, 205))))


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize("activation", [None, "leaky_relu", "gelu"])
def test_depthwise_bands_of_rows(stride, activation):
    for channels, size, padding in ((16, (14, 70), 1), (37, (9, 31), 0), (144, (3, 15), 2), (300, (6, 1), 7)):
        case = Case("conv2d", groups=channels, stride=stride, padding=padding, activation=activation)
        case.check_guarded(LAYOUTS["last"](normal((2, channels, *size))))


@pytest.mark.parametrize("activation", ["leaky_relu", "silu"])
@each_layout
def test_every_block_of_a_product_of_few_terms(activation, layout):
    for rows, columns in itertools.product((1, 5, 8, 13, 19), (15, 30, 48, 61, 79)):
        outputs, width = (rows, columns) if layout is not LAYOUTS["last"] else (columns, rows)
        case = Case("conv2d", kernel=(1, 1 + rows % 2), outputs=outputs, activation=activation)
        case.check_guarded(layout(normal((1, 3, 1, width + rows % 2))))


@pytest.mark.parametrize(("kernel", "padding"), [((3, 3), 1), ((1, 1), 0), ((2, 7), (0, 40))], ids=str)
def test_planes_at_stride_2_with_the_lanes_along_the_rows(kernel, padding):
    case = Case("conv2d", kernel=kernel, stride=2, padding=padding, outputs=7, algorithm="direct")
    for width in (31, 32, 63, 96, 2101):
        case.check_guarded(normal((2, 3, 5, width)))
