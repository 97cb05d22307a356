"""How a plan runs: natively, on a team that stays awake, and open to signals."""

import sys
import threading

import numpy as np
import pytest
from arrays import assert_same_bits, channels_last, normal
from processes import python

import fastnorm as fn


def python_calls(function, *arguments):
    function(*arguments)
    calls = []
    sys.setprofile(lambda *event: calls.append(event))
    function(*arguments)
    sys.setprofile(None)
    return len(calls)


def network(depth):
    def function(x, w):
        for _ in range(depth):
            y = np.where(x > 0, x, x * 0.1) @ w
            y = np.concatenate([y[:, 4:], y[:, :4].T.copy().T], 1) - y.max(1, keepdims=True)
            x = np.pad(fn.layer_norm(y), [(0, 0), (1, 0)], "edge")[:, :8] * y[y.argmax(1) % 3].sum(0).clip(
                -1, 1
            )
        return x

    return function


def test_the_steps_call_no_python():
    x, w = normal((5, 8)), normal((8, 8))
    assert python_calls(fn.compile(network(1)), x, w) == python_calls(fn.compile(network(20)), x, w)


def test_a_rare_operator_runs_in_numpy_between_native_steps():
    function, x = fn.compile(lambda x: np.arctan2(x * 2, x.T + 1) * x), normal((300, 300))
    assert [("in NumPy" in line) for line in function.explain(x).splitlines()] == [False, False, True, False]
    np.testing.assert_allclose(function(x), np.arctan2(x * 2, x.T + 1) * x, 1e-5)


def test_more_axes_than_the_kernels_take():
    x = normal((2,) * 11)
    np.testing.assert_allclose(
        fn.compile(lambda x: (x.T * x + 1).sum(3))(x), (x.T * x + 1).sum(3), 1e-5, 1e-5
    )


@pytest.mark.parametrize("threads", [2, 7, 16])
def test_the_bits_do_not_follow_the_threads(threads):
    function, x, w = fn.compile(network(3)), normal((40000, 8)), normal((8, 8))
    fn.set_num_threads(1)
    expected = function(x, w)
    fn.set_num_threads(threads)
    assert_same_bits(function(x, w), expected)


@pytest.mark.parametrize("layout", [np.asarray, channels_last])
def test_half_sums_across_the_memory_order(layout):
    weight = np.full((8, 8, 1, 1), 1 / 8, np.float16)
    function = fn.compile(lambda x: fn.conv2d(x, weight).sum((2, 3)))
    np.testing.assert_array_equal(
        function(layout(np.ones((1, 8, 64, 64), np.float16))), np.full((1, 8), 4096)
    )


def products(x):
    for _ in range(60):
        x = np.tanh(x @ x)
    return x


def test_other_threads_run_meanwhile():
    function, x = fn.compile(products), normal((400, 400))
    function(x)

    def gets_a_turn():
        worker = threading.Thread(target=function, args=[x])
        worker.start()
        is_running = worker.is_alive()
        worker.join()
        return is_running

    before = sys.getswitchinterval()
    sys.setswitchinterval(100)
    try:
        # A plan that kept the GIL would always finish first. On a busy machine, any plan sometimes does.
        assert any(gets_a_turn() for _ in range(20))
    finally:
        sys.setswitchinterval(before)


@pytest.mark.parametrize("openmp", [True, False], ids=["OpenMP", "own threads"])
def test_ctrl_c_is_answered_between_steps(openmp):
    source = f"""
        import signal, threading
        import numpy as np, fastnorm as fn, fastnorm.onnx
        from onnx_files import model_of
        from systems import press_ctrl_c

        fn._native.runtime._team.set_openmp({openmp})
        weights = dict(w=np.ones((1, 2048, 1), "f"), r=np.zeros((1, 2048, 2048), "f"))
        text = model_of("(float[t, b, 1] x) => (float h)", ", h = RNN<hidden_size=2048>(x, w, r)", **weights)
        model = fn.onnx.load(text.SerializeToString(), memory_limit=1 << 40)
        short = model(np.ones((2, 1, 1), "f"))
        seen = []

        def interrupt(*_):
            seen.append(None)
            if len(seen) == 3:
                raise KeyboardInterrupt
            threading.Timer(0.01, press_ctrl_c).start()

        signal.signal(signal.SIGINT, interrupt)
        interrupt()
        try:
            model(np.ones((8000, 1, 1), "f"))
        except KeyboardInterrupt:
            print(len(seen), np.array_equal(model(np.ones((2, 1, 1), "f")), short))
    """
    # Only a run that answers one signal is sent the next.
    assert python(source) == "3 True"


@pytest.mark.parametrize("last", [0, 1, 3])
def test_constants_may_have_more_than_32_axes(last):
    x = np.arange(last, dtype=np.float32).reshape(*[1] * 39, last)
    zero, addend = np.zeros([1] * 40, np.float32), x - 1

    def f(x):
        return np.maximum(x + addend, zero)

    for exact in (False, True):
        np.testing.assert_array_equal(fn.compile(f, exact=exact)(x), f(x), strict=True)
