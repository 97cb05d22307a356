"""Builds of OpenMP and BLAS other than those installed here, made by altering what is."""

import sys
from pathlib import Path

import pytest
from processes import python


@pytest.mark.skipif(sys.platform != "linux", reason="uses /proc")
def test_a_libgomp_that_cannot_stop_its_threads(tmp_path):
    paths = {word for word in Path("/proc/self/maps").read_text().split() if "/libgomp.so" in word}
    if not paths:
        pytest.skip("not linked to the system's libgomp")
    # GCC 9 added the function, under a new symbol version.
    library = Path(paths.pop()).read_bytes().replace(b"omp_pause_resource_all", b"omp_pause_resource_not")
    (old := tmp_path / "libgomp.so.1").write_bytes(library.replace(b"OMP_5.0\0", b"OMP_X.0\0"))
    source = f"""
        import ctypes, os
        old = ctypes.CDLL({str(old)!r})
        import workload
        assert not hasattr(ctypes.CDLL(workload.fn._native.runtime._team.__file__), "omp_pause_resource_all")
        expected = workload.digest()
        if (child := os.fork()) == 0:
            os._exit(workload.digest() != expected)
        print(os.waitpid(child, 0)[1], workload.digest() == expected, workload.fn.get_num_threads())
    """
    assert python(source, FASTNORM_NUM_THREADS="3") == "0 True 3"


@pytest.mark.parametrize("integer", ["c_int32", "c_int64"])
def test_blas_integers_of_either_width(integer):
    source = f"""
        import ctypes, numpy as np, fastnorm as fn
        from arrays import assert_within, normal
        from scipy.linalg import cython_blas
        calls = []

        def matrix(data, rows, columns, pitch):
            first = np.ctypeslib.as_array(ctypes.cast(data, ctypes.POINTER(ctypes.c_float)), (1,))
            return np.lib.stride_tricks.as_strided(first, (rows, columns), (4, 4 * pitch))

        @ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)
        def sgemm(_, __, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
            sizes = [ctypes.{integer}.from_address(size).value for size in (m, n, k, lda, ldb, ldc)]
            calls.append(all(0 < size < 1000 for size in sizes))
            if calls[-1]:
                m, n, k, lda, ldb, ldc = sizes
                kept = matrix(c, m, n, ldc) if ctypes.c_float.from_address(beta).value else 0
                matrix(c, m, n, ldc)[:] = matrix(a, m, k, lda) @ matrix(b, k, n, ldb) + kept

        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        name = b"void (char *, char *, {integer[2:]}_t *)"
        cython_blas.__pyx_capi__["sgemm"] = new(("PyCapsule_New", ctypes.pythonapi))(sgemm, name, None)
        x, weight = normal((1, 32, 12, 12)), normal((40, 32, 3, 3))
        found = fn.conv2d(x, weight, algorithm="winograd")
        assert_within(found, fn.conv2d(np.float64(x), weight), 1e-2)
        print(set(calls))
    """
    assert python(source, FASTNORM_GEMM="blas") == "{True}"
