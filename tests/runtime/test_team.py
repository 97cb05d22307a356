"""The helper threads follow their caller's floating-point mode, and sit out when they do not help."""

import platform
import sys

import pytest
from processes import IS_SANITIZED, python

from fastnorm.runtime.threads import OPENMP

pytestmark = pytest.mark.skipif(
    sys.platform != "linux", reason="uses affinity, /proc and the C library's fenv_t"
)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="sets MXCSR")
@pytest.mark.parametrize("bits", [0x8040, 0x2000, 0x4000, 0x6000], ids=["flush", "down", "up", "to zero"])
def test_the_callers_mode_gives_the_same_bits_on_any_thread_count(bits):
    source = f"""
        import ctypes, numpy as np, fastnorm as fn
        from arrays import normal
        fn._native.runtime._team.set_adapting(False)
        libm, usual, changed = ctypes.CDLL(None), (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
        libm.fegetenv(usual), libm.fegetenv(changed)
        changed[7] |= {bits}
        x = normal((4, 16, 200, 200))
        tiny, weight = x * np.float32(1e-39), normal((16, 16, 3, 3))

        def results(threads, mode):
            fn.set_num_threads(threads)
            libm.fesetenv(mode)
            found = fn.layer_norm(x), fn.conv2d(x, weight), fn.resize(tiny, scale=1.5), fn.avg_pool2d(tiny, 2)
            libm.fesetenv(usual)
            return [result.tobytes() for result in found]

        before = results(4, usual)  # starts the helpers, which inherit this mode
        alone = results(1, changed)
        print(alone != before, results(4, changed) == alone, results(4, usual) == before)
    """
    assert python(source) == "True True True"


@pytest.mark.skipif(IS_SANITIZED, reason="sanitized calls outlast the time for which a team is left out")
@pytest.mark.skipif(not OPENMP, reason="counts sleeps, and only OpenMP can be told to sleep after each call")
def test_a_team_on_one_core_is_left_out_and_tried_again():
    source = """
        import os, re, time, pathlib, numpy as np
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        earlier_tasks = set(os.listdir("/proc/self/task"))
        import fastnorm as fn
        x = np.ones((128, 1024), "f")

        def sleeps():
            helpers = set(os.listdir("/proc/self/task")) - earlier_tasks
            texts = [pathlib.Path(f"/proc/self/task/{task}/status").read_text() for task in helpers]
            return sum(int(re.search(r"\\nvoluntary_ctxt_switches:\\s+(\\d+)", text)[1]) for text in texts)

        def wakings(calls):
            time.sleep(0.06)
            before = sleeps()
            for _ in range(calls):
                fn.layer_norm(x)
            time.sleep(0.06)
            return sleeps() - before

        adapting, after_a_pause = wakings(1000), wakings(1)
        fn._native.runtime._team.set_adapting(False)
        print(adapting, after_a_pause, wakings(1000))
    """
    output = python(source, FASTNORM_NUM_THREADS="4", OMP_WAIT_POLICY="passive")
    adapting, after_a_pause, always = map(int, output.split())
    assert adapting < always / 2 and after_a_pause > 0
