"""Test data that is fixed unless FASTNORM_TEST_SEED is set. The soak runs each file that imports this."""

import numpy as np
from arrays import FLOAT32, normal
from machines import SEED


def fresh_rng(seed):
    return np.random.default_rng([seed, SEED] if SEED else seed)


def fresh_normal(shape, dtype=FLOAT32, seed="x"):
    return normal(shape, dtype, f"{seed} {SEED}" if SEED else seed)
