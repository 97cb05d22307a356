"""One model at many shapes: on eight threads at once, and for long."""

import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from arrays import assert_same_bits
from changing_models import MODELS, feeds
from processes import MEGABYTES, measures_memory, python

import fastnorm as fn


@pytest.mark.parametrize("name", MODELS)
def test_eight_threads_give_the_serial_results(name, request):
    inputs = list(feeds(48))
    expected = list(map(MODELS[name](), inputs))
    request.addfinalizer(lambda interval=sys.getswitchinterval(): sys.setswitchinterval(interval))  # noqa: B008
    sys.setswitchinterval(1e-5)
    fn.set_num_threads(2)
    with ThreadPoolExecutor(8) as pool:
        for found, wanted in zip(pool.map(MODELS[name](), inputs[::-1] * 2), expected[::-1] * 2, strict=True):
            assert_same_bits(np.asarray(found), np.asarray(wanted))


# Those that prepare a plan at nearly every call get fewer.
@measures_memory
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("one plan", 10_000),
        ("lengths from data", 10_000),
        ("a growing loop", 10_000),
        ("guards that fail", 750),
        ("constants from data", 750),
    ],
)
def test_memory_is_flat_over_differing_shapes(name, count):
    source = f"""{MEGABYTES}
        import ctypes, gc, sys
        from changing_models import MODELS, feeds
        def held():
            gc.collect(), fn.release_memory(), getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
            return np.array([megabytes("VmRSS"), sys.getallocatedblocks()])
        model = MODELS[{name!r}]()
        for number, x in enumerate(feeds({count} * 6 // 5)):
            if number == {count} // 5:
                before = held()
            model(x)
        print(*held() - before)
    """
    megabytes, objects = map(float, python(source, timeout=600, FASTNORM_NUM_THREADS="1").split())
    # A free-threaded Python has another allocator, which keeps more pages.
    assert megabytes < (16 if sysconfig.get_config_var("Py_GIL_DISABLED") else 4) and objects < 1000
