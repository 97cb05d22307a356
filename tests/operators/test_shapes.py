"""The Jobs of the operators that move values without changing them."""

import numpy as np
import pytest
from arrays import FLOAT32, FLOAT64, assert_same_bits
from machines import (
    SEED,
    each_isa,  # noqa: F401
    scattered,
    values,
)

from fastnorm.executor.queue import NOW
from fastnorm.operators.options import AxisOptions, KeyOptions, ShapeOptions
from fastnorm.operators.shapes import ASSIGN, CONCATENATE, RESHAPE

pytestmark = [pytest.mark.usefixtures("each_isa"), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def test_jobs_that_only_copy():
    rng = np.random.default_rng(SEED)
    x, row = values(rng, (6, 40, 50), FLOAT32), values(rng, (1, 1, 1, 25), FLOAT64)
    out, key = scattered(rng, np.zeros_like(x)), (2, ..., slice(None, None, -2))
    ASSIGN.job(KeyOptions(key), NOW, x, row, out=out)
    assert_same_bits(out, ASSIGN.run(KeyOptions(key), x, row))
    assert ASSIGN.job(KeyOptions((np.array([1]), ...)), NOW, x, row, out=out) is NotImplemented

    out = np.empty((100, 120), FLOAT32)
    RESHAPE.job(ShapeOptions(out.shape), NOW, x.T, out=out)
    assert_same_bits(out, x.T.reshape(out.shape))

    out = np.zeros((6, 80, 50))
    CONCATENATE.job(AxisOptions(1), NOW, x, x[:, :0], x, out=out, placed={0})
    assert_same_bits(out, np.concatenate([np.zeros(x.shape), x], 1))
