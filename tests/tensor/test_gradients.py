"""Gradients against finite differences, and the tape's rules."""

import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from arrays import (
    FLOAT32,
    FLOAT64,
    assert_same_bits,
    assert_within,
    channels_last,
    each_dtype,
    normal,
)
from cases import each_isa
from expressions import each_expression, expression, oracle
from tensors import gradients

import fastnorm as fn
from fastnorm.launch.elementwise import large_arrays


@each_expression
def test_results_match_the_oracle(name):
    for dtype, tolerance in ((FLOAT32, 2e-5), (FLOAT64, 1e-12)):
        function, arrays = expression(name, dtype)
        expected = np.asarray(oracle(name)(*(array.astype(float) for array in arrays)))
        assert_within(np.asarray(function(*arrays)), expected, tolerance * (1 + np.abs(expected).max()))


@each_expression
def test_a_tensor_gives_the_bits_of_an_array(name):
    function, arrays = expression(name, FLOAT32)
    for requires_grad in (False, True):
        result = function(*(fn.Tensor(array, requires_grad) for array in arrays))
        assert isinstance(result, fn.Tensor) and result.requires_grad == requires_grad
        assert_same_bits(result.numpy(), np.asarray(function(*arrays)))


@each_expression
def test_gradients_match_finite_differences(name):
    function, arrays = expression(name, FLOAT64)
    seed, step = normal(np.shape(function(*arrays)), FLOAT64, "grad"), 1e-6
    for place, grad in enumerate(gradients(function, arrays)):
        for trial in range(3):
            direction = normal(grad.shape, FLOAT64, f"direction {trial}")
            ahead, behind = (
                function(
                    *arrays[:place], np.asarray(arrays[place] + sign * step * direction), *arrays[place + 1 :]
                )
                for sign in (1, -1)
            )
            slope = np.sum((ahead - behind) * seed) / (2 * step)
            assert np.sum(grad * direction) == pytest.approx(slope, rel=1e-6, abs=1e-6), f"argument {place}"


@each_expression
def test_float32_gradients_follow_float64_in_both_layouts(name):
    function, arrays = expression(name, FLOAT32)
    exact = gradients(function, [array.astype(float) for array in arrays])
    for isa in each_isa():
        for layout in (np.asarray, lambda x: channels_last(x) if x.ndim == 4 else x):
            for grad, expected in zip(gradients(function, list(map(layout, arrays))), exact):
                assert grad.dtype == FLOAT32
                assert_within(grad, expected, 2e-5 * (1 + np.abs(expected).max()), isa)


@each_expression
def test_threaded_gradients_follow_numpys(name, monkeypatch):
    function, arrays = expression(name, FLOAT64)
    small = gradients(function, arrays)
    monkeypatch.setattr(large_arrays, "MANY", 1)
    for grad, expected in zip(gradients(function, arrays), small):
        np.testing.assert_allclose(grad, expected, rtol=1e-11, atol=1e-12)


def network(x, filters, gain):
    y = fn.batch_norm_train(fn.conv2d(x, filters, padding=1), gain, activation="silu").output
    return fn.avg_pool2d(fn.resize(fn.max_pool2d(y, 2), scale=1.5), 3)


def network_inputs(dtype):
    return [normal(shape, dtype) for shape in ((3, 20, 40, 44), (24, 20, 3, 3), (24,))]


def test_gradients_have_the_same_bits_on_any_number_of_threads():
    found = []
    for threads in (1, 2, 3, 7):
        fn.set_num_threads(threads)
        found.append(gradients(network, network_inputs(FLOAT32)))
        for grad, first in zip(found[-1], found[0]):
            assert_same_bits(grad, first)


@each_dtype
def test_a_gradient_has_its_tensors_dtype(dtype):
    arrays = network_inputs(dtype)
    exact = gradients(network, [array.astype(float) for array in arrays])
    for grad, expected in zip(gradients(network, arrays), exact):
        assert grad.dtype == dtype
        # Rounding moves some maxima, so single elements can be far off.
        assert np.linalg.norm(grad.astype(float) - expected) < 0.15 * np.linalg.norm(expected)


def leaf(*values):
    return fn.Tensor(np.array(values, float), requires_grad=True)


def test_gradients_add_up_until_cleared():
    x = leaf(1, 2)
    for _ in range(2):
        (x * x + x).sum().backward()
    assert x.grad.tolist() == [6, 10]
    x.grad = None
    x.sum().backward()
    assert x.grad.tolist() == [1, 1]


def test_two_gradients_do_not_share_their_changes():
    a, b = leaf(1, 2), leaf(3, 4)
    (a + b).backward(np.ones(2))
    a.grad *= 5
    assert (a.grad.tolist(), b.grad.tolist()) == ([5, 5], [1, 1])


def test_a_long_chain_needs_no_recursion():
    y = x = leaf(1)
    for _ in range(30_000):
        y = y + 1
    y.backward()
    assert x.grad.item() == 1
    for _ in range(100_000):
        x = x + 1
    del x


def test_backward_frees_what_was_saved():
    hidden = leaf(1, 2) + 1
    saved, loss = weakref.ref(hidden.numpy().base), (hidden * hidden).sum()
    del hidden
    assert saved() is not None
    loss.backward()
    assert saved() is None
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def test_writing_to_a_saved_value_leaves_the_gradient_right():
    x = leaf(1, 2)
    y = x.exp()
    loss = (y * y).sum()
    y *= 0
    y.relu_()
    loss.backward()
    np.testing.assert_allclose(x.grad.numpy(), 2 * np.exp([2, 4]))


def test_no_grad_holds_for_its_own_thread_alone():
    x, elsewhere = leaf(1), []
    with fn.no_grad():
        thread = threading.Thread(target=lambda: elsewhere.append((x * 2).requires_grad))
        thread.start()
        thread.join()
        assert not (x * 2).requires_grad
    assert elsewhere == [True] and (x * 2).requires_grad
    assert not fn.no_grad()(lambda: x * 2)().requires_grad


def test_a_marked_tensor_changes_only_under_no_grad():
    x = leaf(1)
    with pytest.raises(RuntimeError, match="no_grad"):
        x += 1
    with fn.no_grad():
        x += 1
    (x * x).backward()
    assert x.grad.item() == 4


@pytest.mark.parametrize(
    "call",
    [
        np.sort,
        np.cumprod,
        np.arctan,
        np.linalg.norm,
        np.add.reduce,
        np.fft.fft,
        lambda x: np.add(x, 1, out=np.empty(2)),
        lambda x: fn.layer_norm_backward(x, x),
    ],
)
def test_a_call_that_would_lose_a_gradient_raises(call):
    with pytest.raises(TypeError, match="no gradient"):
        call(leaf(2, 1))
    np.testing.assert_array_equal(np.asarray(call(leaf(2, 1).detach())), call(np.array([2.0, 1.0])))


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: leaf(1, 2).backward(), ValueError),
        (lambda: leaf(1, 2).backward(np.ones(3)), ValueError),
        (lambda: fn.Tensor([1.0]).backward(), RuntimeError),
        (lambda: fn.Tensor([1], requires_grad=True), TypeError),
    ],
)
def test_a_gradient_that_cannot_be_taken_is_an_error(call, error):
    with pytest.raises(error, match="grad"):
        call()


@pytest.mark.parametrize(
    ("shape", "function"),
    [
        ((1, 2), lambda w: np.repeat(w, 2**18, 0)),
        ((3, 2), lambda w: w[np.zeros(2**18, int)]),
        ((2**21,), lambda w: w[np.full((2, 2**16), -1)]),
        ((2**12, 2**6, 2), lambda w: w[np.full((2**14, 1), 7, np.uint64), np.array([-1, 3])]),
        ((1, 2), lambda w: np.pad(w, ((0, 2**18), (0, 0)), "edge")),
        ((1, 2, 1, 1), lambda w: fn.resize(w, (512, 512))),
        ((1, 2, 1, 1), lambda w: fn.resize(w, (512, 512), mode="nearest")),
        ((1, 2, 1, 3), lambda w: fn.resize(w, (512, 512), mode="nearest", channel_axis=-1)),
    ],
)
def test_many_gradients_fall_on_one_element(shape, function):
    grads = []
    for dtype in (FLOAT32, FLOAT64):
        y = function(w := fn.Tensor(np.ones(shape, dtype), requires_grad=True))
        y.backward(np.full(y.shape, 0.1, np.float32))
        grads.append(w.grad.numpy())
    np.testing.assert_allclose(*grads, rtol=1e-6)
    np.testing.assert_allclose(grads[0].sum(dtype=float), 0.1 * y.size, rtol=1e-6)


def test_the_gradient_of_a_few_rows_needs_no_wider_table():
    w = fn.Tensor(np.ones((4096, 256), np.float32), requires_grad=True)
    loss = w[np.array([5, 5, -1])].sum()
    tracemalloc.start()
    loss.backward()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    # The gradient, and the copy that the Tensor keeps.
    assert peak < 2.2 * w.numpy().nbytes
    assert w.grad.numpy()[[4, 5, -1], 0].tolist() == [0, 2, 1]


@pytest.mark.parametrize("length", [2, 6, 14, 26])
def test_a_nearest_gradient_goes_to_the_input_that_was_read(length):
    for size in range(40, 200, 7):
        x = fn.Tensor(np.arange(length, dtype=np.float32).reshape(1, 1, 1, -1), requires_grad=True)
        y = fn.resize(x, (40, size), mode="nearest")
        y.sum().backward()
        assert x.grad.numpy().ravel().tolist() == np.bincount(y.numpy().astype(int).ravel()).tolist()
