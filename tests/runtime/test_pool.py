"""The pool that results and scratch come from."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import FLOAT32, assert_same_bits, normal
from processes import python

import fastnorm as fn
from fastnorm._native.runtime import _pool

X = normal((256, 1024))


@pytest.fixture(autouse=True)
def _empty_pool():
    fn.release_memory()


def test_the_suite_runs_with_poisoned_buffers():
    assert np.isnan(_pool.empty((100_000,), FLOAT32)).all()


def test_an_idle_buffer_is_reused_until_released():
    address = fn.layer_norm(X).ctypes.data
    assert _pool.held_bytes() >= X.nbytes
    result = fn.layer_norm(X)
    assert result.ctypes.data == address and _pool.held_bytes() < X.nbytes
    del result
    fn.release_memory()
    assert _pool.held_bytes() == 0


def test_an_array_that_grows_leaves_no_trail_of_buffers():
    for rows in range(64, 512):
        _pool.empty((rows, 1024), FLOAT32)
    assert _pool.held_bytes() == 512 * 1024 * 4


def test_near_sizes_that_alternate_both_come_to_be_reused():
    for rows in (240, 256, 240, 256):
        _pool.empty((rows, 1024), FLOAT32)
    assert _pool.held_bytes() == (240 + 256) * 1024 * 4


def test_a_view_keeps_its_buffer_out_of_the_pool():
    view = fn.layer_norm(X)[5:].T[::2]
    before = view.copy()
    later = [fn.rms_norm(X) for _ in range(3)]
    fn.release_memory()
    assert not any(np.shares_memory(view, result) for result in later)
    assert_same_bits(view, before)


def test_results_are_ordinary_arrays():
    expected = fn.layer_norm(X)
    assert_same_bits(pickle.loads(pickle.dumps(expected)), expected)
    for rows in (1, 255, 700):
        result = fn.layer_norm(X)
        result.resize((rows, 1024), refcheck=False)
        assert_same_bits(result[:256], expected[:rows])
        del result
        assert_same_bits(fn.layer_norm(X), expected)


def test_numpy_s_own_arrays_stay_out_of_the_pool():
    result = fn.layer_norm(X)
    held = _pool.held_bytes()
    assert (result + 1).nbytes == X.nbytes
    assert _pool.held_bytes() == held


def test_many_small_buffers():
    results = [fn.layer_norm(X[: 8 + i % 40]) for i in range(200)]
    expected = results[39].copy()
    del results
    assert 0 < _pool.held_bytes() < 200 * X[:48].nbytes
    assert_same_bits(fn.layer_norm(X[:47]), expected)


def test_no_two_threads_get_one_buffer():
    def holds_its_own(mark):
        for iteration in range(3000):
            ends = _pool.empty((8192 + 1024 * (iteration % 3),), FLOAT32)[::4096]
            ends[:] = mark
            if iteration % 500 == mark:
                fn.release_memory()
            if (ends != mark).any():
                return False
        return True

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(holds_its_own, range(8)))
    fn.release_memory()
    assert _pool.held_bytes() == 0


@pytest.mark.parametrize(
    ("variables", "cap"),
    [({}, 256), ({"FASTNORM_POOL_MB": "20"}, 20), ({"FASTNORM_POOL_MB": "0"}, 0)],
    ids=str,
)
def test_the_pool_is_capped(variables, cap):
    source = f"""
        import numpy as np, fastnorm as fn
        from fastnorm._native.runtime import _pool
        x = np.ones((2048, 1024), "f")
        results = [fn.layer_norm(x) for _ in range({cap // 8 + 3})]
        del results
        print(_pool.held_bytes() / 2**20)
    """
    assert cap - 8 <= float(python(source, **variables)) <= cap
