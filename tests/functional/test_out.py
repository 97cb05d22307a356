"""Writing into `out=`: any layout, in place, overlapping, or unfit."""

import numpy as np
import pytest
from arrays import FLOAT16, FLOAT32, LAYOUTS, assert_same_bits, copy_into, each_dtype, each_layout, normal
from cases import EVERYTHING, GIVEN_NORMS, Case, each, each_isa

SHAPE = (2, 6, 7, 9)
WRITERS = [
    *(case for case in EVERYTHING if case.takes_out),
    Case("conv2d", padding=1, groups=6),
    Case("conv2d", padding=1, algorithm="winograd"),
]
SAME_SHAPE = [case for case in WRITERS if case.options.get("stride", 1) == 1 and case.function != "resize"]


@each(WRITERS)
@each_layout
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_out_may_be_any_view_and_nothing_round_it_changes(case, layout, dtype):
    arguments = case.arguments(layout(normal(SHAPE, dtype)))
    verify = case.expect(arguments)
    n, c, h, w = verify.shape
    views = [
        np.s_[:n, 2 : c + 2, :h, :w],
        np.s_[1 : n + 1, :c, 1 : h + 1, 1 : w + 1],
        np.s_[::2, ::2, ::2, ::2],
        np.s_[::-2, :c, ::-2, :w],
    ]
    for _ in each_isa():
        for arrange in (*LAYOUTS.values(), np.asfortranarray):
            for index in views:
                memory = arrange(np.full(np.multiply(verify.shape, 2), 777, dtype))
                out = memory[index]
                assert case.run(arguments | {"out": out})[0] is out
                verify([out])
                out[...] = 777
                assert (memory == 777).all()


@each(WRITERS)
@each_layout
def test_out_may_be_dense_in_either_layout_or_unaligned(case, layout):
    arguments = case.arguments(layout(normal(SHAPE)))
    verify, blank = case.expect(arguments), np.full_like(case.run(arguments)[0], np.nan)
    for out in (
        *(np.copy(arrange(blank)) for arrange in LAYOUTS.values()),
        copy_into(bytearray(blank.nbytes + 1), blank, 1),
    ):
        assert case.run(arguments | {"out": out})[0] is out
        verify([out])


@each(case for case in SAME_SHAPE if case.options.get("algorithm") != "winograd")
@each_dtype
@each_layout
def test_in_place(case, dtype, layout):
    x = layout((normal((2, 6, 70, 90)) + 30).astype(dtype))
    arguments = case.arguments(x)
    for name in each_isa():
        copy = np.copy(x)
        assert case.run(arguments | {"x": copy, "out": copy})[0] is copy
        assert_same_bits(copy, case.run(arguments)[0], name)


@each(WRITERS)
@pytest.mark.parametrize("shift", [-300, -1, 0, 1, 300])
def test_out_may_overlap_the_input(case, shift):
    x = normal((2, 6, 20, 20))
    expected, memory = case(x), bytearray(200_000)
    out = copy_into(memory, np.zeros_like(expected), 4 * (300 + shift))
    case(copy_into(memory, x, 4 * 300), out=out)
    assert_same_bits(out, expected)


@each(SAME_SHAPE)
@pytest.mark.parametrize(
    "view",
    [np.flip, lambda x: x.swapaxes(2, 3), lambda x: x.swapaxes(1, 3)],
    ids=["flip", "rows", "channels"],
)
def test_out_may_be_another_view_of_the_input(case, view):
    x = normal((2, 6, 6, 6))
    verify = case.expect(case.arguments(x))
    verify([case(x, out=view(x))])


@each(case for case in SAME_SHAPE if "pool" not in case.function)
@each_layout
def test_out_may_overlap_the_parameters(case, layout):
    arguments = case.arguments(layout(normal((2, 6, 40, 40))))
    expected = case.run(arguments)[0]
    for name in {"weight", "bias", "mean", "var", "divisor"} & set(arguments):
        memory = bytearray(expected.nbytes)
        out = copy_into(memory, expected)
        case.run(arguments | {name: copy_into(memory, arguments[name]), "out": out})
        assert_same_bits(out, expected, name)


@each(WRITERS)
def test_an_unfit_out_is_refused(case):
    x = normal(SHAPE)
    fit = np.zeros_like(case(x))
    frozen = fit.copy()
    frozen.flags.writeable = False
    for out in (
        fit[:1],
        fit[None],
        fit.ravel(),
        fit.astype(np.float64),
        fit.astype(np.int32),
        frozen,
        fit.tolist(),
    ):
        with pytest.raises((ValueError, TypeError), match=rf"^{case.function}\b.*\bout\b"):
            case(x, out=out)
        assert not np.any(out)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (Case("layer_norm"), "first"),
        (Case("layer_norm", axis=1), "first"),
        (Case("group_norm", num_groups=4, activation="relu"), "first"),
        (Case("group_norm", num_groups=4, activation="relu"), "last"),
        (GIVEN_NORMS[0], "first"),
        (Case("layer_norm_backward"), "first"),
        (Case("instance_norm_backward"), "last"),
        (Case("resize", scale=2), "first"),
        (Case("resize", scale=2, mode="nearest"), "last"),
    ],
    ids=str,
)
def test_results_large_enough_to_be_streamed(case, layout):
    """A batch of 34 MB of copies, so that the oracle need only see one."""
    side = 66 if case.function == "resize" else 132
    arguments = case.arguments(LAYOUTS[layout](normal((1, 20, side, side))))
    verify = case.expect(arguments)
    for name in {"x", "grad"} & set(arguments):
        arguments[name] = LAYOUTS[layout](arguments[name].repeat(25, 0))
    for _ in each_isa():
        result = case.run(arguments)[0]
        assert result.nbytes > 32 << 20
        verify([result[:1]])
        assert (result == result[:1]).all()
    if case.takes_out:
        # Streaming stores need an alignment that this `out` lacks.
        out = copy_into(bytearray(result.nbytes + 4), np.zeros_like(result), 4)
        assert_same_bits(case.run(arguments | {"out": out})[0], result)
