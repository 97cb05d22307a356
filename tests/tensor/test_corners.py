"""Corners of NumPy's and PyTorch's behaviour that a Tensor follows."""

import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from tensors import marked

import fastnorm as fn

each_half = pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])


@pytest.mark.parametrize(
    "call", [lambda t: t.clip(), lambda t: np.clip(t, None, None), lambda t: np.pad(t, 0)]
)
def test_a_call_with_nothing_to_do_still_gives_another_tensor(call):
    t = fn.Tensor(np.ones(2))
    result = call(t)
    result += 1
    assert t.tolist() == [1, 1]


@pytest.mark.parametrize(
    "write",
    [
        lambda t: t.__imul__(np.float64(0.3)),
        lambda t: t.__iadd__(np.arange(512) / 7),
        lambda t: t.__setitem__(t < 0, 0),
        lambda t: np.clip(t, -0.5, 0.5, out=t),
    ],
)
def test_a_write_needs_no_second_array(write):
    array = np.linspace(-1, 1, 512 * 512, dtype=np.float32).reshape(512, 512)
    t, borrower = fn.Tensor(array).astype(np.float32), fn.Tensor(array)
    address, expected = t.data_ptr(), array.copy()
    tracemalloc.start()
    try:
        write(t)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert t.data_ptr() == address and peak < array.nbytes
    write(borrower)
    assert np.array_equal(array, expected)
    write(expected)
    assert np.array_equal(t, expected) and np.array_equal(borrower, expected)


def test_a_large_sum_goes_into_a_wider_tensor():
    a, out = np.ones(1 << 16, np.float32), fn.Tensor(np.zeros(1 << 16))
    np.add(a, a, out=out)
    assert out.dtype == np.float64 and (out == 2).all()


def test_a_write_under_no_grad_keeps_the_gradient():
    x = marked([1, 2])
    y = x * 3
    with fn.no_grad():
        y += 1
    (y + x).sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_zeros_like_takes_gradients_with_the_values():
    x = marked([1, 2])
    y = np.zeros_like(x)
    y[0] = x[1] * 3
    (y + x).sum().backward()
    assert x.grad.tolist() == [1, 4]


def test_tensors_in_a_list_keep_their_gradients():
    x, y = marked([1, 2]), fn.Tensor(np.zeros(2))
    y[:] = [x[0], 5]
    np.concatenate([y + [0, x[1]], [x[1]]]).sum().backward()  # noqa: RUF005
    assert x.grad.tolist() == [1, 2]


@each_half
def test_gradients_of_half_floats_survive_long_reductions(dtype):
    count = 1 << 17
    for reduce in (np.mean, np.max):
        x = marked(np.ones(count), dtype)
        reduce(x).backward(1024)
        assert set(x.grad.astype(float).tolist()) == {1024 / count}
    x = marked([3, 5] * (count // 2), dtype)
    with np.errstate(over="ignore"):
        x.var().backward(1024)
    assert x.grad.astype(float).tolist()[:2] == [-2048 / count, 2048 / count]


@each_half
def test_gradients_of_half_floats_add_up_without_stalling(dtype):
    x = marked([1], dtype)
    x[np.zeros(4096, int)].sum().backward()
    assert x.grad.item() == 4096
    x = marked(np.zeros((4096, 2)), dtype)
    x.softmax(0).backward(np.ones(x.shape))
    assert not x.grad.any()


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 1, 2)])
def test_prod_has_a_gradient_in_any_shape(shape):
    x = marked(np.ones(shape))
    x.prod().backward()
    assert np.array_equal(x.grad, np.ones(shape))


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x < 300,
        lambda x: x == -1,
        lambda x: np.greater(-200, x),
        lambda x: x >= 2,
        lambda x: np.take(x, [True, False]),
        lambda x: np.take(x, []),
    ],
)
@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_integers_behave_as_in_numpy(call, dtype):
    array = np.array([1, 2, 127], dtype)
    assert call(fn.Tensor(array)).tolist() == call(array).tolist()


def test_bad_axes_and_widths_are_named():
    t = fn.Tensor(np.ones(2))
    with pytest.raises(np.exceptions.AxisError):
        t.swapaxes(0, 1)
    with pytest.raises(ValueError, match="pad_width"):
        np.pad(t, -1)


@each_half
def test_sums_of_half_types_do_not_stall(dtype):
    ones = fn.Tensor(np.ones((8192, 2), dtype))
    for mean in (lambda t: t.mean(0), lambda t: t.sum(0) / 8192, fn.compile(lambda t: t.mean(0))):
        assert mean(ones).tolist() == [1, 1]
    assert ones.sum(0).dtype == ones.var(0).dtype == dtype


@pytest.mark.parametrize("name", ["gelu", "sigmoid", "silu", "leaky_relu", "rms_norm", "instance_norm"])
def test_a_method_in_place_gives_what_its_function_does(name):
    x = np.linspace(-3, 4, 24, dtype=np.float32).reshape(2, 3, 4)
    t = fn.Tensor(x) + 0
    expected = getattr(fn if "norm" in name else fn.Tensor, name)(t).numpy()
    assert getattr(t, f"{name}_")() is t
    np.testing.assert_array_equal(t.numpy(), expected)


def test_a_variance_in_integers_is_refused():
    with pytest.raises(TypeError, match="must be a float type, not int32"):
        fn.Tensor(np.arange(6.0)).var(dtype=np.int32)
