"""Results do not depend on the threads, and other Python threads may run or call at the same time."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import BFLOAT16, FLOAT64, assert_same_bits, each_layout, normal
from cases import EVERYTHING, GRADIENTS, IMAGE_OPERATIONS, NORMS, Case, each, each_arrangement, each_isa

import fastnorm as fn
from fastnorm.launch.conv import winograd_costs


def assert_independent_of_threads(case, x):
    arguments = case.arguments(x)
    for name in each_isa():
        fn.set_num_threads(1)
        serial = case.run(arguments)
        for count in (2, 3, 7):
            fn.set_num_threads(count)
            for result, expected in zip(case.run(arguments), serial, strict=True):
                assert_same_bits(result, expected, f"{case}, {count} threads, {name}")


# A thread is woken for each 32768 elements, so every input here is enough for seven.
@each([*NORMS, *GRADIENTS])
@pytest.mark.parametrize(
    ("shape", "dtype"), [((5, 38, 35, 37), BFLOAT16), ((1, 2, 347, 353), FLOAT64)], ids=str
)
@each_layout
def test_norms(case, shape, dtype, layout):
    assert_independent_of_threads(case, layout(normal(shape, dtype)))


@each_arrangement
@pytest.mark.parametrize("shape", [(1, 240_002), (3, 80_002), (300, 800), (20_001, 12)], ids=str)
def test_norms_from_one_huge_group_to_many_short_ones(arrangement, shape):
    rows = normal(shape) + 3
    for case in (arrangement.case(rows), arrangement.case(rows).backward()):
        assert_independent_of_threads(case, arrangement.place(rows))


@each([*IMAGE_OPERATIONS, Case("conv2d", padding=1, groups=20)])
@each_layout
def test_image_operations(case, layout):
    assert_independent_of_threads(case, layout(normal((2, 20, 75, 83))))


@each([Case("resize", scale=1.7), Case("avg_pool2d", kernel_size=3, stride=1), Case("conv2d")])
def test_a_single_plane(case):
    assert_independent_of_threads(case, normal((1, 1, 490, 500)))


@pytest.mark.parametrize(
    "shape", [(1, 200, 7, 7), (1, 24, 60, 61)], ids=["split by channels", "split by tiles"]
)
@pytest.mark.parametrize("tile", [2, 4, 6])
def test_winograd(gemm, shape, tile, monkeypatch):
    monkeypatch.setattr(winograd_costs, "choose_tile", lambda *_: tile)
    assert_independent_of_threads(Case("conv2d", padding=1, algorithm="winograd"), normal(shape))


@pytest.mark.parametrize("algorithm", ["auto", "direct"])
def test_a_small_plane_with_many_channels(algorithm):
    assert_independent_of_threads(Case("conv2d", padding=1, algorithm=algorithm), normal((1, 200, 7, 7)))


def test_python_threads_may_call_everything_at_once():
    calls = [(case, case.arguments(normal((2, 16, 48, 48), seed=repr(case)))) for case in EVERYTHING]
    serial = [case.run(arguments) for case, arguments in calls]
    with ThreadPoolExecutor(8) as executor:
        concurrent = executor.map(lambda call: call[0].run(call[1]), calls * 4, timeout=60)
        for results, expected in zip(concurrent, serial * 4):
            for pair in zip(results, expected, strict=True):
                assert_same_bits(*pair)


@each(EVERYTHING)
def test_the_gil_is_released(case):
    """With forced switches out of reach, the other thread can run only if a call lets go of the GIL."""
    arguments = case.arguments(normal((2, 16, 64, 64)))
    if case.function == "conv2d":
        x = arguments.pop("x")
        call, arguments = fn.PreparedConv2d(**arguments), {"x": x}
    else:
        call = getattr(fn, case.function)
    call(**arguments)
    fn.set_num_threads(1)
    go, ran, interval = threading.Event(), threading.Event(), sys.getswitchinterval()
    second_thread = threading.Thread(target=lambda: go.wait() and ran.set())
    sys.setswitchinterval(1000)
    try:
        second_thread.start()
        go.set()
        # A busy machine may leave the thread waiting for thousands of quick calls.
        deadline = time.monotonic() + 10
        while not ran.is_set() and time.monotonic() < deadline:
            call(**arguments)
        assert ran.is_set()
    finally:
        sys.setswitchinterval(interval)
        second_thread.join()


@each(EVERYTHING)
def test_subnormals_still_work_afterwards(case):
    least = np.array([1], np.uint32).view(np.float32)
    arguments = case.arguments(normal((2, 16, 48, 48)))
    for name in each_isa():
        case.run(arguments)
        assert (least + least).view(np.uint32) == 2, name


def test_worker_threads_keep_subnormals_after_a_convolution():
    fn.set_num_threads(3)
    x = np.full((8, 1, 200, 200), 1e-40, np.float32)
    for algorithm in ("winograd", "direct"):
        Case("conv2d", algorithm=algorithm)(normal((1, 32, 64, 64)))
        assert_same_bits(fn.channel_norm(x, [0], [1], [1], [0]), x)
