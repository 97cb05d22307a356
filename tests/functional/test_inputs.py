"""What every function accepts, and the dtype and memory order of what it returns."""

import numpy as np
import pytest
from arrays import (
    FLOAT32,
    FLOAT64,
    assert_same_bits,
    copy_into,
    each_dtype,
    each_layout,
    memory_order,
    normal,
)
from cases import EVERYTHING, GRADIENTS, NORMS, Case, each

import fastnorm as fn

SHAPE = (2, 6, 7, 9)


def embedded(x, index, shape):
    """A copy of x as a view of a larger array of NaN, in the same memory order."""
    view = np.full_like(x, np.nan, shape=shape)[index]
    view[...] = x
    return view


VIEWS = {
    "cropped": lambda x: embedded(x, np.s_[1:, 1:-1, 2:, :-3], np.add(x.shape, (1, 2, 2, 3))),
    "some channels": lambda x: embedded(x, np.s_[:, 3:], np.add(x.shape, (0, 3, 0, 0))),
    "every other": lambda x: embedded(x, np.s_[::2, ::2, ::2, ::2], np.multiply(x.shape, 2)),
    "reversed": lambda x: np.flip(x),
    "reversed rows": lambda x: x[::-1, :, ::-1],
    "transposed": lambda x: x.swapaxes(2, 3),
    "fortran": np.asfortranarray,
    "broadcast batch": lambda x: np.broadcast_to(x[:1], x.shape),
    "broadcast rows": lambda x: np.broadcast_to(x[:, :, :1], x.shape),
    "unaligned": lambda x: copy_into(bytearray(x.nbytes + 1), x, 1),
    "record field": lambda x: np.rec.fromarrays([x, np.zeros(x.shape, "u1")])["f0"].view(np.ndarray),
}


@each(EVERYTHING)
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_strides_and_alignment(case, view):
    for x in (normal(SHAPE), normal((2, 7, 9, 6), np.float16).transpose(0, 3, 1, 2)):
        case.check(view(x))


def swapped(array):
    return array.astype(array.dtype.newbyteorder())


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


class ArrayLike:
    def __init__(self, array):
        self.array = array

    def __array__(self, dtype=None, copy=None):
        return self.array


def every_array(arguments, convert):
    return {
        name: convert(value) if isinstance(value, np.ndarray) else value for name, value in arguments.items()
    }


@each(EVERYTHING)
@pytest.mark.parametrize(
    "convert",
    [swapped, read_only, ArrayLike, memoryview, np.ndarray.tolist, VIEWS["unaligned"]],
    ids=["swapped", "read-only", "array-like", "memoryview", "list", "unaligned"],
)
def test_every_array_argument_may_be_anything_that_numpy_takes(case, convert):
    arguments = case.arguments(normal(SHAPE, FLOAT64))
    for result, expected in zip(case.run(every_array(arguments, convert)), case.run(arguments), strict=True):
        assert_same_bits(result, expected)


@each(EVERYTHING)
def test_a_mapped_file(case, tmp_path):
    x = normal(SHAPE)
    np.save(tmp_path / "x.npy", x)
    assert_same_bits(
        case.run(case.arguments(x) | {"x": np.load(tmp_path / "x.npy", mmap_mode="r")})[0], case(x)
    )


@each(EVERYTHING)
@each_layout
def test_inputs_are_not_written_or_returned(case, layout):
    arguments = case.arguments(layout(normal(SHAPE)))
    before = every_array(arguments, np.copy)
    results = case.run(arguments)
    for name, value in arguments.items():
        if isinstance(value, np.ndarray):
            assert_same_bits(value, before[name], name)
            assert not any(np.shares_memory(value, result) for result in results), name


@each(EVERYTHING)
def test_integers_and_bools_are_promoted(case):
    for dtype in ("bool", "uint8", "int8", "int16", "uint16", "int32", "int64", "uint64"):
        x = np.abs(normal(SHAPE) * 3).astype(int).astype(dtype)
        arguments = case.arguments(x.astype(np.result_type(dtype, FLOAT32)))
        assert_same_bits(case.run(arguments | {"x": x})[0], case.run(arguments)[0], dtype)


@each(EVERYTHING)
@each_dtype
def test_parameters_are_cast_to_the_compute_type(case, dtype):
    arguments = case.arguments(normal(SHAPE, dtype))
    names = [name for name in ("weight", "bias", "mean", "var", "divisor") if name in arguments]
    for given in (np.float64, np.float16):
        converted = {name: arguments[name].astype(given) for name in names}
        same = {name: converted[name].astype(arguments[name].dtype) for name in names}
        result = case.run(arguments | converted)[0]
        assert result.dtype == dtype
        assert_same_bits(result, case.run(arguments | same)[0])


@each(EVERYTHING)
@each_layout
def test_the_result_keeps_the_memory_order(case, layout):
    x = layout(normal(SHAPE))
    for view in (x, VIEWS["cropped"](x)):
        result = case(view)
        assert memory_order(result) == memory_order(x)
        assert type(result) is np.ndarray and result.flags.writeable


@each(case for case in EVERYTHING if not case.is_over_axes)
@pytest.mark.parametrize("channel_axis", [-1, 3])
@each_layout
def test_channels_on_the_last_axis(case, channel_axis, layout):
    x, case = np.moveaxis(layout(normal(SHAPE)), 1, -1), case.but(channel_axis=channel_axis)
    case.check(x)
    assert memory_order(case(x)) == memory_order(x)


@each(case for case in EVERYTHING if case.function != "batch_norm_train" and case not in GRADIENTS[:1])
@each_dtype
def test_an_empty_batch_gives_an_empty_result(case, dtype):
    full = case.run(case.arguments(normal(SHAPE, dtype)))
    empty = case.run(case.arguments(normal((0, *SHAPE[1:]), dtype)))
    assert (empty[0].shape, empty[0].dtype) == ((0, *full[0].shape[1:]), dtype)
    for gradient, like in zip(empty[1:], full[1:]) if case.is_backward else ():
        assert_same_bits(gradient, np.zeros_like(like))


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        (Case("batch_norm_train"), (0, 4, 3)),
        (Case("batch_norm_train"), (2, 4, 0)),
        *(
            (case, (2, 4, 0))
            for case in [*NORMS, *GRADIENTS]
            if not case.function.startswith(("batch", "channel")) and "axis" not in case.options
        ),
        (Case("layer_norm", axis=0), (0, 4)),
    ],
    ids=repr,
)
def test_statistics_over_nothing_are_an_error(case, shape):
    with pytest.raises(ValueError, match=rf"^{case.function}\b"):
        case(normal(shape))


def test_numpy_scalars_and_lists_serve_as_options():
    x, two = normal(SHAPE), np.int64(2)
    assert_same_bits(
        fn.group_norm(x, two, eps=np.float32(0.5), channel_axis=np.int8(1)), fn.group_norm(x, 2, eps=0.5)
    )
    assert_same_bits(fn.layer_norm(x, axis=two, eps=1), fn.layer_norm(x, axis=2, eps=1.0))
    assert_same_bits(fn.resize(x, [two, 5]), fn.resize(x, (2, 5)))
    assert_same_bits(fn.max_pool2d(x, two, stride=[1, two]), fn.max_pool2d(x, 2, stride=(1, 2)))
