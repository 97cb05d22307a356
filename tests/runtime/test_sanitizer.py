"""A sanitized build must see a kernel that is given one element too many, wherever the array lies."""

import sys
import textwrap

import pytest
from processes import IS_SANITIZED, run

PRELUDE = """
import numpy as np, fastnorm as fn
from fastnorm.arrays.lengths import Scope
from fastnorm.arrays.region import Region
from fastnorm.launch.elementwise.copies import copy
from fastnorm.executor.queue import NOW
from fastnorm.executor.recorder import Recorder
FLOAT32, ones = np.dtype("f4"), np.ones(10_002, "f4")
"""
OVERRUNS = {
    "pool": """
        pooled = NOW.empty((10_001,), FLOAT32)
        copy(NOW, np.lib.stride_tricks.as_strided(pooled, [10_001 + extra]), ones[: 10_001 + extra])
    """,
    "arena": """
        plan = Recorder(Scope())
        first, second, out = (plan.empty((32,), FLOAT32) for _ in range(3))
        copy(plan, Region((32 + extra,), FLOAT32, (4,), first.buffer), ones[: 32 + extra])
        copy(plan, second, first)
        copy(plan, out, second)
        plan.finish([], [out]).run([])
    """,
}


@pytest.mark.skipif(not IS_SANITIZED, reason="needs make sanitize")
@pytest.mark.parametrize("place", OVERRUNS)
def test_an_overrun_is_seen(place):
    loop = "for extra in (0, 1):\n" + textwrap.indent(textwrap.dedent(OVERRUNS[place]), "    ")
    child = run(sys.executable, "-uc", f"{PRELUDE}{loop}    print(extra)", timeout=300)
    assert child.stdout.split() == ["0"] and "AddressSanitizer" in child.stderr, child.stderr
