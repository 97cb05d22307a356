"""Picks the instruction set, and loads its kernel modules on first use."""

import os
from typing import Any

import numpy as np

from fastnorm import _imports
from fastnorm._native.system import _cpu

AVAILABLE = _cpu.INSTRUCTION_SETS
_NAMES = ("baseline", "avx2", "avx512")


class _Variants(dict[np.dtype, Any]):
    """One kernel module's builds for the current instruction set, by dtype."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __missing__(self, dtype: np.dtype) -> Any:
        self[dtype] = _imports.load(f"fastnorm._variants.{self._module}_{_current}_{dtype.name}")
        return self[dtype]


elementwise = _Variants("_elementwise")
kernels = _Variants("_kernels")
products = _Variants("_products")
convolution = _Variants("_convolution")
winograd = _Variants("_winograd")
_current = AVAILABLE[-1]


def current() -> str:
    return _current


def select(name: str) -> None:
    global _current
    if name not in AVAILABLE:
        problem = "which this CPU lacks" if name in _NAMES else "which is no instruction set of fastnorm's"
        raise ValueError(f"FASTNORM_ISA is {name!r}, {problem}; choose from {', '.join(AVAILABLE)}")
    _current = name
    for variants in (elementwise, kernels, products, convolution, winograd):
        variants.clear()


select(os.environ.get("FASTNORM_ISA") or _current)
