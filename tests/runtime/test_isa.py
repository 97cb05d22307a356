"""Choosing an instruction set."""

import platform
from pathlib import Path

import pytest
from arrays import normal
from cases import each_isa
from processes import import_error, python

import fastnorm as fn
from fastnorm.runtime import isa

NAMES = ("baseline", "avx2", "avx512")
PRINT_ISA = "import fastnorm; print(fastnorm.runtime_info()['isa'])"


def test_the_default_is_the_widest_available():
    assert python(PRINT_ISA) == max(isa.AVAILABLE, key=NAMES.index)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 flags from /proc"
)
def test_detection_agrees_with_the_kernel():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "baseline": set(),
        "avx2": {"avx2", "fma", "f16c", "bmi2"},
        "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"},
    }
    assert set(isa.AVAILABLE) == {name for name, needed in needs.items() if needed <= flags}


@pytest.mark.parametrize("name", [*NAMES, "sse9"])
def test_the_environment_forces_one_or_says_why_not(name):
    if name in isa.AVAILABLE:
        assert python(PRINT_ISA, FASTNORM_ISA=name) == name
    else:
        message = import_error(FASTNORM_ISA=name)
        assert "FASTNORM_ISA" in message and name in message


def test_selecting_changes_the_kernels_that_run():
    """Vectors of different widths add in different orders."""
    x, results = normal((64, 1000)), set()
    for name in each_isa():
        assert fn.runtime_info()["isa"] == isa.current() == name
        results.add(fn.layer_norm(x).tobytes())
    assert len(results) == len(isa.AVAILABLE)


def test_selecting_an_unknown_one_changes_nothing():
    before = isa.current()
    with pytest.raises((ValueError, RuntimeError), match="sse9"):
        isa.select("sse9")
    assert isa.current() == before
