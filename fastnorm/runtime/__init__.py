"""The choice of instruction set, threads and memory that every kernel runs with."""

from typing import TypedDict

from fastnorm import blas
from fastnorm._native.platform import _cpu
from fastnorm.runtime import isa, memory, threads


class RuntimeInfo(TypedDict):
    isa: str
    available_isas: tuple[str, ...]
    threads: int
    openmp: bool
    gemm: str
    l2_cache_bytes: int
    pool_bytes: int


def runtime_info() -> RuntimeInfo:
    """Describe what the kernels run on.

    Returns
    -------
    dict
        ``isa`` is the instruction set in use and ``available_isas`` those that this CPU has.
        ``threads`` is the thread count, and ``openmp`` says whether this build can use more than one.
        ``gemm`` is Winograd's matrix product, ``"blas"`` or ``"native"``.
        ``pool_bytes`` is the idle memory kept for later results.

    Examples
    --------
    >>> fn.runtime_info()["isa"] in ("baseline", "avx2", "avx512")
    True
    """
    return {
        "isa": isa.current(),
        "available_isas": isa.AVAILABLE,
        "threads": threads.get_num_threads(),
        "openmp": threads.OPENMP,
        "gemm": blas.backend(isa.current()),
        "l2_cache_bytes": _cpu.L2_BYTES,
        "pool_bytes": memory.held_bytes(),
    }
