import os

import hypothesis
import pytest

import fastnorm as fn
from fastnorm import blas
from fastnorm._native.system import _pool, _team
from fastnorm.runtime import isa

pytest.register_assert_rewrite("arrays", "cases", "processes", "plans", "onnx_peers")

SEED, ROUNDS = int(os.getenv("FASTNORM_TEST_SEED", "0")), float(os.getenv("FASTNORM_TEST_ROUNDS", "1"))
hypothesis.settings.register_profile(
    "seeded", derandomize=not SEED, deadline=None, database=None, max_examples=round(40 * ROUNDS)
)
hypothesis.settings.load_profile("seeded")

# Every new result and scratch buffer starts as NaN, so that a value never written shows.
_pool.set_poisoning(True)
# A test on 7 threads must really run on 7, however few the cores.
_team.set_adapting(False)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if SEED:
        config.option.hypothesis_seed = str(SEED)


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
