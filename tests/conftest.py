import os

import hypothesis
import numpy as np
import pytest

import fastnorm as fn
from fastnorm import blas
from fastnorm._native.runtime import _pool, _team
from fastnorm.launch.matmul import integer_weights, packing, rotated
from fastnorm.replay import _cache
from fastnorm.runtime import isa

pytest.register_assert_rewrite("arrays", "cases", "processes", "plans", "onnx_peers", "hard_data")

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
    _cache.forget()


@pytest.fixture
def paired_everywhere(monkeypatch):
    """Plans use the paired product on any CPU, as they do on those where it is quicker."""
    monkeypatch.setattr(packing, "_fewest_paired", lambda: (24, 96, 96))


@pytest.fixture
def unsurveyed(monkeypatch):
    """All weights pass for trained and balanced, so that the kernels meet those that are not."""
    for module in (packing, integer_weights, rotated):
        monkeypatch.setattr(module, "feature_gains", lambda packed, **_: np.ones(packed.features, np.float32))


@pytest.fixture(params=["blas", "native"])
def gemm(request):
    blas.select(request.param)
    return request.param
