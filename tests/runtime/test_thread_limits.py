"""threadpoolctl's limits hold for our kernels, and our use of BLAS leaves its limits working."""

import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from processes import python
from systems import needs_openblas
from threadpoolctl import threadpool_limits

import fastnorm as fn


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
@pytest.mark.parametrize("imports", ["threadpoolctl, fastnorm as fn", "fastnorm as fn, threadpoolctl"])
def test_a_limit_holds_round_a_kernel(imports):
    source = f"""
        import os, numpy as np, {imports}
        for limit in (1, 2, None):
            with threadpoolctl.threadpool_limits(limit):
                before = len(os.listdir("/proc/self/task"))
                fn.layer_norm(np.ones((1000, 1000), "f"))
                print(len(os.listdir("/proc/self/task")) - before)
    """
    assert python(source, FASTNORM_NUM_THREADS="5").split() == ["0", "1", "3"]


def test_a_limit_only_lowers_the_count_and_leaves_nothing_behind():
    fn.set_num_threads(3)
    for options, expected in (((2,), 2), ((1, "openmp"), 1), ((1, "blas"), 3), ((8, "openmp"), 3)):
        with threadpool_limits(*options):
            assert fn.get_num_threads() == expected
        assert fn.get_num_threads() == 3
    with ThreadPoolExecutor(1) as second_thread:
        second_thread.submit(fn.set_num_threads, 6).result()
    assert fn.get_num_threads() == 6


def test_each_thread_has_its_own_limit():
    fn.set_num_threads(4)
    together = Barrier(3, timeout=60)

    def counts(limit):
        with threadpool_limits(limit, "openmp"):
            together.wait()
            inside = fn.get_num_threads()
            together.wait()
        return inside, fn.get_num_threads()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(counts, (1, 2, None))) == [(1, 4), (2, 4), (4, 4)]


BLAS = """
        import workload, scipy.linalg, threadpoolctl
        from concurrent.futures import ThreadPoolExecutor
        def counts():
            found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
            return {library["num_threads"] for library in found if "numpy.libs" not in library["filepath"]}
"""


@needs_openblas
def test_another_thread_can_limit_blas_after_a_convolution():
    source = f"""{BLAS}
        def limited():
            with threadpoolctl.threadpool_limits(3, "blas"):
                return counts()
        workload.digest()
        print(ThreadPoolExecutor().submit(limited).result())
    """
    assert python(source, FASTNORM_GEMM="blas", OPENBLAS_NUM_THREADS="2") == "{3}"


@needs_openblas
def test_sgemm_gets_one_thread_under_another_threads_limit():
    source = f"""{BLAS}
        def during():
            with workload.fn.blas.single_threaded_sgemm:
                return counts()
        with threadpoolctl.threadpool_limits(3, "blas"):
            print(ThreadPoolExecutor().submit(during).result(), counts())
    """
    assert python(source) == "{1} {3}"
