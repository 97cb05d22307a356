"""Compiling changes neither what arguments mean, nor what results are."""

import dataclasses

import numpy as np
import pytest
from arrays import BFLOAT16, assert_same_bits, each_dtype, normal
from plans import assert_close
from processes import python
from systems import needs_fork

import fastnorm as fn
from fastnorm import nn

X = normal((3, 4))
each_mode = pytest.mark.parametrize("exact", [False, True])


@pytest.mark.parametrize("protocol", ["__array__", "__array_interface__", "__dlpack__"])
def test_an_array_like_is_traced(protocol):
    array = X.copy()
    names = [protocol, "__dlpack_device__"]
    like = type("Like", (), {name: property(lambda _, name=name: getattr(array, name)) for name in names})()
    w = fn.Tensor(np.float32(2), requires_grad=True)
    for compiled in (fn.compile(lambda x: x[0] * 2), fn.compile(lambda x: x[0] * w)):
        for _ in range(2):
            array += 1
            assert compiled([like]).tolist() == (array * 2).tolist()


def test_a_tensor_from_elsewhere_gets_its_gradient_once_it_is_marked():
    w = fn.Tensor(X[0])
    compiled = fn.compile(lambda x: (x * w.T).sum())
    assert type(compiled(X)) is np.float32
    w.requires_grad = True
    for _ in range(2):
        compiled(X).backward()
    assert_close(w.grad, 2 * X.sum(0))
    assert "multiply" in compiled.explain(X)


def test_a_call_that_records_nothing_is_compiled():
    traces, layer, w = [], nn.Conv2d(1, 1, 1), fn.Tensor(X[0], requires_grad=True)

    @fn.compile
    def function(x):
        traces.append(1)
        with fn.no_grad():
            scaled = x * w
        return layer(x[None]), scaled + w.detach()

    for _ in range(3):
        results = function(X)
    # The first call runs uncompiled, and finds that nothing is recorded.
    assert (len(traces), *map(type, results)) == (2, np.ndarray, np.ndarray)


def test_a_result_of_a_tensor_from_elsewhere_has_value_semantics():
    w = fn.Tensor(X[0])

    def function(x):
        y = x * w
        row = y[0]
        row += 1
        return y, row

    assert_close(fn.compile(function)(X), (X * X[0], X[0] * X[0] + 1))


def taken_and_changed(x):
    y = x * 2
    row = np.take(y, 0, 0)
    row += 1
    return y + row


@each_mode
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (lambda x: np.tile(x * 2, 3), normal((2, 1))),
        (lambda x: (x * 2)[-1].copy(), X),
        (lambda x: (x * 2).T.copy(), X),
        (lambda x: (x * 2)[::-1].copy(), X),
        (taken_and_changed, X),
        (lambda x: (np.tile(x * 2, (2, 1))[::2] + 2) * 3, X[0]),
        (lambda x: np.dot(x, x.T), np.arange(6).reshape(2, 3).astype(BFLOAT16)),
        (lambda x: x**2, X > 0),
    ],
)
def test_a_result_is_a_real_array(function, x, exact):
    result = fn.compile(function, exact)(x)
    assert_same_bits(result, function(x))
    assert result.flags.writeable and result.flags.c_contiguous
    assert getattr(result.base, "nbytes", result.nbytes) == result.nbytes


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0)])
@pytest.mark.parametrize("kind", [np.asarray, fn.Tensor])
def test_an_exact_sum_of_a_pad_has_the_uncompiled_bits(mode, order, kind):
    x = kind(normal((40, 30, 20)).transpose(order))
    for width in (0, 1):
        function = lambda x, width=width: [np.pad(x, width, mode).sum(axis) for axis in range(3)]  # noqa: E731
        for result, expected in zip(fn.compile(function, exact=True)(x), function(x)):
            assert_same_bits(np.asarray(result), np.asarray(expected))


@each_dtype
def test_an_exact_relu_keeps_the_sign_that_numpy_gives_a_zero(dtype):
    x = np.full(70, -0.0, dtype)
    for function in (lambda x: np.maximum(x, 0), lambda x: np.maximum(0, x), lambda x: np.maximum(x, -0.0)):
        assert_same_bits(fn.compile(function, exact=True)(x), function(x))


@needs_fork
def test_a_fork_beside_a_busy_thread_leaves_no_lock_held():
    source = """
        import os, signal, sys, threading, warnings
        import numpy as np, fastnorm as fn
        warnings.simplefilter("ignore", DeprecationWarning)
        sys.setswitchinterval(1e-5)
        x, w = np.ones(4), fn.Tensor(np.ones(50_000), requires_grad=True)
        compiled = fn.compile(lambda x: x + 1)
        jobs = lambda: compiled(x), lambda: fn.compile(np.exp)(x), lambda: w.sum().backward()
        done = threading.Event()
        def repeat(job):
            while not done.is_set():
                job()
        threads = [threading.Thread(target=repeat, args=(job,)) for job in jobs]
        for thread in threads:
            thread.start()
        status = 0
        for _ in range(40):
            if not (child := os.fork()):
                signal.alarm(20)
                for job in jobs:
                    job()
                os._exit(0)
            if status := os.waitpid(child, 0)[1]:
                break
        done.set()
        print(status)
    """
    assert python(source, timeout=120) == "0"


def test_an_exact_write_keeps_the_memory_order():
    def function(x, subtrahend):
        y = x * 2
        y -= subtrahend
        return y.sum(0), y.sum(1)

    arrays = np.asfortranarray(normal((50, 60))), normal((50, 60), seed="other")
    for result, expected in zip(fn.compile(function, exact=True)(*arrays), function(*arrays)):
        assert_same_bits(result, expected)


@each_mode
def test_results_are_tensors_only_if_an_argument_is_one(exact):
    ids = np.array([2, 0])
    compiled = fn.compile(lambda i, _: (rows := fn.Tensor(X)[i] * 2, rows.sum(), i + 1, i.sum()), exact)
    assert list(map(type, compiled(ids, X))) == [np.ndarray, np.float32, np.ndarray, np.int64]
    assert list(map(type, compiled(ids, [fn.Tensor(X)]))) == [fn.Tensor] * 4
    assert_same_bits(compiled(ids, X)[0], X[ids] * 2)


@each_mode
@pytest.mark.parametrize(
    "view",
    [
        lambda image: image[:8, :9],
        lambda image: image[:8, :9].T,
        lambda image: image[:8, :1],
        lambda image: image[:8, :9][:: 1 if image.shape[1] % 2 else -1, None],
        lambda image: image[:8, :9].T.copy().T if image.shape[1] % 3 == 2 else image.T[:8, :9],
        lambda image: np.broadcast_to(image[:8, None, :9], (8, 3, 9)),
    ],
)
def test_crops_of_one_shape_share_their_plans(exact, view):
    traces = []

    def function(x, y):
        return x * 2 + y, x.sum(), x.reshape(-1), y.sum(0)

    compiled = fn.compile(lambda *both: traces.append(1) or function(*both), exact)
    for width in [*range(20, 60)] * 2:
        x, y = view(normal((20, width))), view(normal((20, 20)))
        assert_close(compiled(x, y), function(x, y), 0 if exact else 2e-5)
    assert len(traces) <= (1 if exact else 2)


@pytest.mark.parametrize("unknown", [lambda _: None, lambda _: {}, {}.__getitem__])
def test_an_object_that_answers_to_any_name_is_no_array(unknown):
    config = type("Config", (), {"k": 3, "__getattr__": lambda _, name: unknown(name)})()
    assert_same_bits(fn.compile(lambda x, config: x * config.k)(X, config), X * 3)


def test_an_array_interface_may_be_the_instances_own():
    array, like, doubled = X.copy(), type("Like", (), {})(), fn.compile(lambda x: x * 2)
    like.__array_interface__ = array.__array_interface__
    for _ in range(2):
        array += 1
        assert_same_bits(doubled(like), array * 2)


def test_equal_dataclasses_with_other_types_get_their_own_plans():
    step = dataclasses.make_dataclass("Step", ["size"], frozen=True)
    compiled = fn.compile(lambda x, step: x + step.size)
    assert [compiled(np.arange(2), step(number)).dtype for number in (1, 1.0)] == [np.int64, np.float64]
