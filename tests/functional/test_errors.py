"""Bad arguments are refused by name, before anything is written."""

import numpy as np
import pytest
from arrays import FLOAT64, normal
from cases import CONVOLUTIONS, EVERYTHING, GRADIENTS, IMAGE_OPERATIONS, NORMS, Case, each

import fastnorm as fn

X = normal((2, 6, 7, 9))
EITHER = (ValueError, TypeError)
CONV, RESIZE = Case("conv2d", padding=1), Case("resize", size=(4, 5))
POOLS = [Case("max_pool2d", kernel_size=3), Case("avg_pool2d", kernel_size=3)]
WITH_EPS = [case for case in [*NORMS, *GRADIENTS] if case.function != "channel_norm"]


def having(test):
    return [case for case in EVERYTHING if test(case)]


def assert_refused(case, error, name, **changes):
    """The message starts with the function and names the argument; `out` is left alone."""
    arguments = case.arguments(X)
    out = np.zeros_like(case.run(arguments)[0])
    if case.takes_out:
        arguments["out"] = out
    with pytest.raises(error, match=rf"(?s)^{case.function}\b.*\b({name})\b") as raised:
        case.run(arguments | changes)
    assert not out.any()
    return str(raised.value)


# The cases, the argument, the error, and bad values.
BAD_OPTIONS = [
    (WITH_EPS, "eps", ValueError, [-1e-5, np.nan, np.inf]),
    (WITH_EPS, "eps", EITHER, ["small", None, 1j]),
    (having(lambda case: case.function.startswith("batch")), "eps", ValueError, [0]),
    (having(lambda case: case.is_over_axes), "axis", ValueError, [4, -5, (1, 1), (3, -1)]),
    (having(lambda case: case.is_over_axes), "axis", EITHER, [1.0, "last", (1, None)]),
    (having(lambda case: not case.is_over_axes), "channel_axis", EITHER, [4, -5, 1.0, None]),
    (IMAGE_OPERATIONS, "channel_axis", ValueError, [0, 2]),
    (having(lambda case: case.takes_activation), "activation", EITHER, ["tanh", "ReLU", 1, ["relu"]]),
    (
        [case.but(activation="leaky_relu") for case in (NORMS[0], CONV)],
        "negative_slope",
        EITHER,
        ["steep", None],
    ),
    (having(lambda case: "num_groups" in case.options), "num_groups", EITHER, [0, -2, 4, 12, 2.0, None]),
    ([CONV, *POOLS], "stride", EITHER, [0, -1, (1, 0), (1, 1, 1), 1.5, "1"]),
    ([CONV, *POOLS], "padding", EITHER, [-1, (0, -1), (1, 1, 1), 0.5, "full"]),
    ([CONV], "dilation", EITHER, [0, -1, (1, 1, 1), 1.5]),
    ([CONV], "groups", EITHER, [0, -1, 4, 1.0]),
    ([CONV], "algorithm", EITHER, ["fft", None]),
    (
        [CONV],
        "weight",
        ValueError,
        [normal(shape) for shape in [(6, 6, 3), (6, 6, 0, 3), (6, 6, 3, 3, 1)]],
    ),
    (POOLS, "kernel_size", EITHER, [0, -1, (2, 0), (2, 2, 2), 2.0, None]),
    (POOLS, "padding", ValueError, [2, (1, 2)]),
    ([RESIZE], "size", EITHER, [0, (4, -1), (4, 5, 6), (4.0, 5), "big", None]),
    ([RESIZE], "scale", EITHER, [2]),
    ([RESIZE], "mode", EITHER, ["cubic", None]),
    ([RESIZE.but(mode="nearest")], "align_corners", ValueError, [True]),
    ([Case("resize", scale=2)], "scale", EITHER, [0, -1, np.nan, np.inf, 0.01, (1, 2, 3), "2x"]),
]


@pytest.mark.parametrize(
    ("case", "name", "error", "values"),
    [
        pytest.param(case, name, error, values, id=f"{case}-{name}")
        for cases, name, error, values in BAD_OPTIONS
        for case in cases
    ],
)
def test_bad_options(case, name, error, values):
    for value in values:
        assert_refused(case, error, name, **{name: value})


def array_names(case):
    return [name for name, value in case.arguments(X).items() if isinstance(value, np.ndarray)]


@each(EVERYTHING)
def test_arrays_that_are_not_real_numbers(case):
    for name in array_names(case):
        array = case.arguments(X)[name]
        for unfit in (
            np.ma.masked_less(array, 0),
            array.astype(complex),
            array.astype(object),
            array.astype(str),
        ):
            assert_refused(case, TypeError, name, **{name: unfit})


@each([*NORMS, *GRADIENTS, *CONVOLUTIONS])
def test_arrays_of_the_wrong_shape(case):
    for name in set(array_names(case)) - {"x", "weight" if case.function == "conv2d" else "x"}:
        array = case.arguments(X)[name]
        for unfit in (array[..., :-1], array[..., :1], np.stack([array, array])):
            message = assert_refused(case, ValueError, name, **{name: unfit})
            assert str(array.shape) in message and str(unfit.shape) in message


@each(EVERYTHING)
def test_too_few_or_too_many_axes(case):
    unfit = [X[0, 0, 0, 0]]
    if not case.is_over_axes:
        unfit.append(X[0, 0, 0])
    if case.options.get("mode") == "nearest":
        unfit += [X[0, 0], X[None, None]]
    elif case in IMAGE_OPERATIONS:
        unfit += [X[0], X[None]]
    for x in unfit:
        assert_refused(case, ValueError, "x|axis|channel_axis|grad|residual", x=x)


@pytest.mark.parametrize(
    ("case", "name", "changes"),
    [
        (CONV, "algorithm", {"algorithm": "winograd", "stride": 2}),
        (CONV, "algorithm", {"algorithm": "winograd", "dilation": 2}),
        (CONV, "algorithm", {"algorithm": "winograd", "weight": normal((6, 6, 3, 2))}),
        (CONV, "algorithm", {"algorithm": "winograd", "x": X.astype(FLOAT64), "out": None}),
        (CONV, "padding", {"padding": "same", "stride": 2}),
        (CONV, "x|weight", {"weight": normal((6, 5, 3, 3))}),
        (CONV, "x|weight|kernel", {"dilation": 5}),
        (POOLS[0], "x|kernel_size", {"kernel_size": 8}),
        (RESIZE, "x", {"x": X[:, :, :0]}),
    ],
    ids=lambda value: ",".join(value) if isinstance(value, dict) else str(value),
)
def test_options_that_do_not_fit_together(case, name, changes):
    assert_refused(case, ValueError, name, **changes)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("momentum", [-0.1, 1.1, np.nan, np.inf, "slow"]),
        ("count", [1, 0, -4, 2.5]),
        ("running_var", [np.ones(2)]),
        ("mean", [np.ones(1), np.ones(3, complex)]),
        ("var", [np.ones((3, 1))]),
    ],
)
def test_bad_running_updates(name, values):
    arguments = dict.fromkeys(["running_mean", "running_var", "mean", "var"], np.ones(3))
    for value in values:
        with pytest.raises(EITHER, match=rf"^update_running_stats\b.*\b{name}\b"):
            fn.update_running_stats(**arguments | {name: value})


@pytest.mark.parametrize("case", [CONV, *POOLS], ids=repr)
@pytest.mark.parametrize("stride", [2**31, 2**62, 2**64])
def test_a_huge_stride_is_right_or_refused(case, stride):
    try:
        result = case(X, stride=stride)
    except ValueError as error:
        assert str(error).startswith(case.function)
    else:
        case.expect(case.arguments(X) | {"stride": 100})([result])


@pytest.mark.parametrize(
    "call",
    [
        lambda: fn.layer_norm(np.broadcast_to(np.float32(1), (2**25, 2**25))),
        lambda: fn.resize(X, (2**24, 2**24)),
        lambda: CONV(X, padding=2**23),
    ],
    ids=["layer_norm", "resize", "conv2d"],
)
def test_a_result_too_large_for_memory(call):
    with pytest.raises(MemoryError):
        call()
    CONV.check(X)
