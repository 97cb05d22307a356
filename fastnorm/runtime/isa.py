"""Picks the instruction set, and loads its kernel modules on first use."""

import os
from functools import cache
from importlib.util import find_spec
from typing import Any, TypeVar, cast

import numpy as np

from fastnorm import _imports
from fastnorm._native.platform import _cpu

AVAILABLE = _cpu.INSTRUCTION_SETS
_NAMES = ("baseline", "avx2", "avx512")


_Kernels = TypeVar("_Kernels")
_every_module: list["Variants[object]"] = []


class Variants(dict[np.dtype, _Kernels]):
    """One kernel module's builds for the current instruction set, by dtype."""

    def __init__(self, module: str) -> None:
        self._module = module
        _every_module.append(cast("Variants[object]", self))

    def __missing__(self, dtype: np.dtype) -> _Kernels:
        self[dtype] = cast(
            _Kernels, _imports.load(f"fastnorm._variants.{self._module}_{_current}_{dtype.name}")
        )
        return self[dtype]


_current, _with_vnni = AVAILABLE[-1], True


def current() -> str:
    return _current


@cache
def _integers(name: str, with_vnni: bool) -> Any:
    plain, dotted = (f"fastnorm._variants._integers_{name}{suffix}_float32" for suffix in ("", "_vnni"))
    return _imports.load(dotted if with_vnni and find_spec(dotted) else plain)


def uses_vnni() -> bool:
    return _with_vnni and _current in _cpu.WITH_VNNI


def integers() -> Any:
    return _integers(_current, uses_vnni())


def select(name: str, with_vnni: bool = True) -> None:
    global _current, _with_vnni
    if name not in AVAILABLE:
        problem = "which this CPU lacks" if name in _NAMES else "which is no instruction set of fastnorm's"
        raise ValueError(f"FASTNORM_ISA is {name!r}, {problem}; choose from {', '.join(AVAILABLE)}")
    _current, _with_vnni = name, with_vnni
    for variants in _every_module:
        variants.clear()


select(os.environ.get("FASTNORM_ISA") or _current)
