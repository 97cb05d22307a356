"""Choosing an instruction set."""

import platform
from pathlib import Path

import pytest
from arrays import normal
from cases import each_isa
from processes import import_error, python

import fastnorm as fn
from fastnorm._native.platform import _cpu
from fastnorm.runtime import isa
from fastnorm.runtime.targets import KERNEL_MODULES, TARGETS

NAMES = ("baseline", "avx2", "avx512")
PRINT_ISA = "import fastnorm; print(fastnorm.runtime_info()['isa'])"


def test_the_default_is_the_widest_available():
    assert python(PRINT_ISA) == max(isa.AVAILABLE, key=NAMES.index)


@pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"), reason="reads x86 flags from /proc"
)
def test_detection_agrees_with_the_kernel():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    wanted = {feature for target in TARGETS for feature in target.features}
    assert wanted & {flag.replace("_", "") for flag in flags} == _cpu.FEATURES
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


def test_a_target_that_the_build_left_out_is_not_chosen():
    source = """
        import importlib.util
        find = importlib.util.find_spec
        importlib.util.find_spec = lambda name, *rest: None if "_avx" in name else find(name, *rest)
        from fastnorm.runtime import isa
        print(isa.current(), *(name for name in isa.EXTENSIONS if "avx" in name))
    """
    assert python(source) == "baseline"


def test_selecting_changes_the_kernels_that_run():
    """Vectors of different widths add in different orders."""
    x, results = normal((64, 1000)), set()
    for name in each_isa():
        assert fn.runtime_info()["isa"] == isa.current() == name
        results.add(fn.layer_norm(x).tobytes())
    assert len(results) == len(isa.AVAILABLE)


def test_an_extension_follows_the_target_that_it_extends():
    for place, target in enumerate(TARGETS):
        assert set(target.modules) <= set(KERNEL_MODULES)
        if target.extends:
            (base,) = (earlier for earlier in TARGETS[:place] if earlier.name == target.extends)
            assert set(base.features) < set(target.features) and not base.extends


@pytest.mark.parametrize(
    ("current", "up_to", "unbuilt", "expected"),
    [
        ("avx2", "avx2_vnni", "none", "avx2_vnni"),
        ("avx2", None, "vnni", "avx2"),
        ("avx2", "avx2", "none", "avx2"),
        ("baseline", "i8mm", "none", "i8mm"),
        ("baseline", None, "i8mm", "dotprod"),
        ("baseline", "dotprod", "none", "dotprod"),
    ],
)
def test_an_extension_replaces_only_its_own_modules(monkeypatch, current, up_to, unbuilt, expected):
    monkeypatch.setattr(isa, "find_spec", lambda variant: unbuilt not in variant)
    monkeypatch.setattr(isa, "_SUPPORTED", [target for target in TARGETS if not isa._is_left_out(target)])
    monkeypatch.setattr(isa, "AVAILABLE", NAMES)
    monkeypatch.setattr(isa._imports, "load", str)
    isa.select(current, up_to)
    assert isa.extended() == expected
    assert isa._load("_integers", "float32") == f"fastnorm._variants._integers_{expected}_float32"
    assert isa._load("_kernels", "float64") == f"fastnorm._variants._kernels_{current}_float64"


def test_selecting_an_unknown_one_changes_nothing():
    before = isa.current()
    with pytest.raises((ValueError, RuntimeError), match="sse9"):
        isa.select("sse9")
    assert isa.current() == before
