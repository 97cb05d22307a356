"""Importing, forking, and sharing a process with other libraries."""

import multiprocessing

import pytest
from processes import python
from systems import needs_fork, needs_openblas


@pytest.fixture(scope="module")
def digest():
    return python("import workload; print(workload.digest())", FASTNORM_NUM_THREADS="1")


def test_a_norm_loads_no_heavy_library():
    source = """
        import sys, numpy as np, fastnorm as fn
        x = np.ones((4, 8, 100, 100), "f")
        fn.layer_norm(x), fn.group_norm(x, 2, activation="gelu"), fn.rms_norm_backward(x, x)
        print([name for name in ("scipy", "torch", "onnx") if name in sys.modules])
    """
    assert python(source) == "[]"


@pytest.mark.parametrize("variables", [{}, {"GOMP_SPINCOUNT": "77"}, {"OMP_WAIT_POLICY": "passive"}], ids=str)
def test_the_environment_is_left_as_found(variables):
    """This checks both Python's view of the environment, and the one that child processes inherit."""
    source = """
        import os, subprocess, sys, numpy
        def environment():
            report = "import os; print(ascii(sorted(os.environ.items())))"
            return dict(os.environ), subprocess.check_output([sys.executable, "-c", report])
        before = environment()
        import workload
        workload.digest()
        print(environment() == before)
    """
    assert python(source, **variables) == "True"


@pytest.mark.parametrize(
    ("variables", "least", "most"),
    [({}, 1, 20_000), ({"GOMP_SPINCOUNT": "77"}, 77, 77), ({"OMP_WAIT_POLICY": "passive"}, 0, 0)],
    ids=["default", "own count", "own policy"],
)
def test_idle_threads_spin_briefly_unless_the_user_says_otherwise(variables, least, most):
    """Long spinning takes the cores from NumPy's matmul. libgomp reports its settings on loading."""
    report = python("import os; os.dup2(1, 2); import fastnorm", OMP_DISPLAY_ENV="verbose", **variables)
    counts = [int(line.split("'")[1]) for line in report.splitlines() if "GOMP_SPINCOUNT" in line]
    if not counts:
        pytest.skip("not built with libgomp")
    assert least <= counts[-1] <= most


@needs_fork
@pytest.mark.parametrize("gemm_name", [pytest.param("blas", marks=needs_openblas), "native"])
def test_use_fork_and_use_in_both(gemm_name):
    source = """
        import os, workload
        expected = workload.digest()
        def works_across(forks):
            if forks == 0:
                return workload.digest() == expected
            if (child := os.fork()) == 0:
                os._exit(not (workload.digest() == expected and works_across(forks - 1)))
            return workload.digest() == expected and os.waitpid(child, 0)[1] == 0
        print(works_across(2))
    """
    assert python(source, FASTNORM_NUM_THREADS="3", FASTNORM_GEMM=gemm_name) == "True"


@needs_fork
@needs_openblas
def test_fork_while_another_thread_is_calling():
    source = """
        import os, threading, workload
        expected, stop = workload.digest(), threading.Event()
        def keep_calling():
            while not stop.is_set():
                workload.digest()
        thread = threading.Thread(target=keep_calling)
        thread.start()
        statuses = set()
        for _ in range(8):
            if (child := os.fork()) == 0:
                os._exit(workload.digest() != expected)
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        thread.join()
        print(statuses)
    """
    assert python(source, FASTNORM_NUM_THREADS="2", FASTNORM_GEMM="blas") == "{0}"


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_multiprocessing(method, digest):
    source = f"""
        import multiprocessing, workload
        workload.digest()
        with multiprocessing.get_context("{method}").Pool(2) as pool:
            print(*pool.map(workload.digest, [0, 0, 0]), workload.digest())
    """
    assert python(source, FASTNORM_NUM_THREADS="2").split() == [digest] * 4
