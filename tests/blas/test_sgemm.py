"""The two GEMM back ends, and the limit on BLAS's own threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import scipy.linalg  # noqa: F401  (loads the BLAS whose threads are counted)
import threadpoolctl
from arrays import assert_same_bits, normal
from processes import import_error, python
from systems import needs_openblas

import fastnorm as fn
from fastnorm import blas

WEIGHT = normal((40, 32, 3, 3))


def blas_threads():
    return {
        pool["filepath"]: pool["num_threads"]
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }


def test_the_selected_back_end_is_reported(gemm):
    assert fn.runtime_info()["gemm"] == gemm


@pytest.mark.parametrize("name", ["blas", "native"])
def test_the_environment_forces_a_back_end(name):
    source = """
        import sys, workload, fastnorm
        workload.digest()
        print(fastnorm.runtime_info()["gemm"], "scipy" in sys.modules)
    """
    assert python(source, FASTNORM_GEMM=name) == f"{name} {name == 'blas'}"


@pytest.mark.parametrize(("is_accelerate", "expected"), [(False, "blas"), (True, "native")])
def test_accelerate_is_used_only_when_asked_for(monkeypatch, is_accelerate, expected):
    monkeypatch.setattr(blas, "BLAS_IS_ACCELERATE", is_accelerate)
    blas.select(None)
    assert blas.backend("baseline") == expected
    blas.select("blas")
    assert blas.backend("baseline") == "blas"


def test_a_bad_back_end_in_the_environment_is_named():
    message = import_error(FASTNORM_GEMM="cublas")
    assert "FASTNORM_GEMM" in message and "cublas" in message


def test_a_prepared_convolution_survives_a_change_of_back_end():
    conv, x = fn.PreparedConv2d(WEIGHT, algorithm="winograd"), normal((1, 32, 20, 20))
    for name in ("blas", "native", "blas"):
        blas.select(name)
        assert_same_bits(conv(x), fn.conv2d(x, WEIGHT, algorithm="winograd"), name)


@pytest.mark.parametrize("algorithm", ["winograd", "direct"])
def test_eight_python_threads_share_one_prepared_convolution(gemm, algorithm):
    inputs = [normal((1, 32, 10 + 7 * i, 50)) for i in range(8)]
    serial = [fn.conv2d(x, WEIGHT, padding=1, algorithm=algorithm) for x in inputs]
    # Unused so far, so that the threads also race to prepare its filters.
    conv, start = fn.PreparedConv2d(WEIGHT, padding=1, algorithm=algorithm), threading.Barrier(8)

    def call_repeatedly(x):
        start.wait(60)
        return [conv(x) for _ in range(10)]

    with threadpoolctl.threadpool_limits(3, "blas"), ThreadPoolExecutor(8) as executor:
        before = blas_threads()
        for results, expected in zip(executor.map(call_repeatedly, inputs, timeout=60), serial):
            for result in results:
                assert_same_bits(result, expected)
        assert blas_threads() == before


@needs_openblas
def test_each_call_restores_the_blas_threads_that_it_found():
    blas.select("blas")
    x, results = normal((1, 32, 60, 60)), []
    for count in (3, 1, 2):
        with threadpoolctl.threadpool_limits(count, "blas"):
            results.append(fn.conv2d(x, WEIGHT, algorithm="winograd"))
            assert set(blas_threads().values()) == {count}
        assert_same_bits(results[-1], results[0])
