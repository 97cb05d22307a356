import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import fastnorm as fn


@pytest.fixture(autouse=True)
def usual_setting():
    before = gc.get_threshold()
    yield
    gc.set_threshold(*before)
    gc.enable()


@pytest.mark.parametrize("thresholds", [(123, 4, 5), (0, 4, 5), (10**7, 4, 5)])
def test_preparing_on_many_threads_leaves_the_collector_as_it_was(thresholds):
    gc.set_threshold(*thresholds)
    gc.disable()
    doubled = fn.compile(lambda x: x * 2)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(doubled, map(np.ones, range(1, 20))))
    with pytest.raises(ZeroDivisionError):
        fn.compile(lambda x: 1 // 0)(np.ones(1))
    assert gc.get_threshold() == thresholds and not gc.isenabled()


def test_a_setting_that_is_made_while_a_function_is_traced_stays():
    fn.compile(lambda x: gc.set_threshold(321) or x + 1)(np.ones(1))
    assert gc.get_threshold()[0] == 321
