"""Picks the instruction set from the table of targets, and loads its kernel modules on first use."""

import os
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import TypeVar, cast

import numpy as np

from fastnorm import _imports
from fastnorm._native.platform import _cpu
from fastnorm.runtime.targets import TARGETS, Target


def _is_left_out(target: Target) -> bool:
    """An old compiler may lack an extension. `make` builds only for its own CPU, but a checkout can move."""
    return bool(target.features) and not find_spec(target.variant(target.modules[0], "float32"))


_SUPPORTED = [
    target for target in TARGETS if _cpu.FEATURES.issuperset(target.features) and not _is_left_out(target)
]
# The instruction sets that this CPU and this build have, from the narrowest to the widest.
AVAILABLE = tuple(target.name for target in _SUPPORTED if not target.extends)
# The extensions that they have, each with the set that it extends. A later one is better.
EXTENSIONS = {target.name: target.extends for target in _SUPPORTED if target.extends}

_Kernels = TypeVar("_Kernels")
_on_select: list[Callable[[], None]] = []
_current = _extended = AVAILABLE[-1]


def _load(module: str, dtype: str) -> ModuleType:
    """Import the module's build for the best extension that has one, or else for the plain target."""
    last = [target.name for target in _SUPPORTED].index(_extended)
    for target in _SUPPORTED[last::-1]:
        if _current in (target.name, target.extends) and module in target.modules:
            return _imports.load(target.variant(module, dtype))
    raise AssertionError(f"{_current} is not among the supported targets")


class Variants(dict[np.dtype, _Kernels]):
    """One kernel module's builds for the current instruction set, by dtype."""

    def __init__(self, module: str) -> None:
        self._module = module
        _on_select.append(self.clear)

    def __missing__(self, dtype: np.dtype) -> _Kernels:
        kernels = self[dtype] = cast(_Kernels, _load(self._module, dtype.name))
        return kernels


def current() -> str:
    return _current


def extended() -> str:
    """Return the best extension in use, or else the instruction set. Packed weights depend on it."""
    return _extended


def select(name: str, up_to: str | None = None) -> None:
    """Use an instruction set with all its extensions, or with none after the target `up_to`."""
    global _current, _extended
    if name not in AVAILABLE:
        is_known = any(target.name == name and not target.extends for target in TARGETS)
        problem = (
            "which this CPU or this build lacks" if is_known else "which is no instruction set of fastnorm's"
        )
        raise ValueError(f"FASTNORM_ISA is {name!r}, {problem}; choose from {', '.join(AVAILABLE)}")
    best = [target.name for target in _SUPPORTED if name in (target.name, target.extends)][-1]
    _current, _extended = name, up_to or best
    for forget in _on_select:
        forget()


select(os.environ.get("FASTNORM_ISA") or _current)
