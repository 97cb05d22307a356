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
    """`make` builds only for its own CPU, and the checkout may since have moved to a better one."""
    return bool(
        target.features and not target.extends and not find_spec(target.variant("_kernels", "float32"))
    )


_SUPPORTED = [
    target for target in TARGETS if _cpu.FEATURES.issuperset(target.features) and not _is_left_out(target)
]
# The instruction sets that this CPU has, from the narrowest to the widest.
AVAILABLE = tuple(target.name for target in _SUPPORTED if not target.extends)
# Those for which it also has an extension with dot products of integers.
WITH_VNNI = tuple(target.extends for target in _SUPPORTED if target.extends and "_integers" in target.modules)

_Kernels = TypeVar("_Kernels")
_on_select: list[Callable[[], None]] = []
_current, _with_extensions = AVAILABLE[-1], True


def _load(module: str, dtype: str) -> ModuleType:
    """Import the module's build for the best extension that has one, or else for the plain target."""
    for target in reversed(_SUPPORTED):
        name = target.variant(module, dtype)
        is_extension = _with_extensions and target.extends == _current and module in target.modules
        if target.name == _current or (is_extension and find_spec(name)):
            return _imports.load(name)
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


def uses_vnni() -> bool:
    return _with_extensions and _current in WITH_VNNI


def select(name: str, with_extensions: bool = True) -> None:
    global _current, _with_extensions
    if name not in AVAILABLE:
        is_known = any(target.name == name and not target.extends for target in TARGETS)
        problem = (
            "which this CPU or this build lacks" if is_known else "which is no instruction set of fastnorm's"
        )
        raise ValueError(f"FASTNORM_ISA is {name!r}, {problem}; choose from {', '.join(AVAILABLE)}")
    _current, _with_extensions = name, with_extensions
    for forget in _on_select:
        forget()


select(os.environ.get("FASTNORM_ISA") or _current)
