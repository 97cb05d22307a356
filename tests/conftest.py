import hypothesis
import pytest

import fastnorm as fn
from fastnorm import blas
from fastnorm._native.system import _pool, _team
from fastnorm.runtime import isa

pytest.register_assert_rewrite("arrays", "cases", "processes", "plans", "onnx_peers")

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=40
)
hypothesis.settings.load_profile("seeded")

# Every new result and scratch buffer starts as NaN, so that a value never written shows.
_pool.set_poisoning(True)
# A test on 7 threads must really run on 7, however few the cores.
_team.set_adapting(False)


@pytest.fixture(autouse=True)
def _restore_runtime():
    instruction_set, threads = isa.current(), fn.get_num_threads()
    yield
    isa.select(instruction_set)
    fn.set_num_threads(threads)
    blas.select(None)


@pytest.fixture(params=["blas", "native"])
def gemm(request):
    blas.select(request.param)
    return request.param
