"""Chooses the back end of Winograd's matrix products. The products themselves are in .pxd files."""

import os

from fastnorm._platform.abi import BLAS_IS_ACCELERATE
from fastnorm.blas._scipy import single_threaded_sgemm

__all__ = ["backend", "select", "single_threaded_sgemm"]

_forced: str | None = None


def select(name: str | None) -> None:
    global _forced
    if name not in (None, "blas", "native"):
        raise ValueError(f"FASTNORM_GEMM must be 'blas' or 'native', not {name!r}")
    _forced = name


def backend(isa: str) -> str:
    """BLAS, unless the microkernel measures faster or BLAS cannot be limited; see docs/kernels.rst."""
    return _forced or ("blas" if isa == "baseline" and not BLAS_IS_ACCELERATE else "native")


select(os.environ.get("FASTNORM_GEMM") or None)
