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
    """Describe what the kernels run on. ``fastnorm info`` prints the same.

    Returns
    -------
    dict
        It has these keys:

        - ``isa`` (str) is the instruction set in use.
        - ``available_isas`` (tuple of str) are those that this CPU can run.
        - ``threads`` (int) is what :func:`get_num_threads` returns.
        - ``openmp`` (bool) says whether this build has OpenMP. One without it starts its own threads.
        - ``gemm`` (str) is the matrix product of Winograd's convolution, ``"blas"`` or ``"native"``.
        - ``l2_cache_bytes`` (int) is the size of the level 2 cache, which the kernels size their blocks by.
        - ``pool_bytes`` (int) is the idle memory that is kept for later results.

    Examples
    --------
    >>> info = fn.runtime_info()
    >>> info["isa"] in info["available_isas"]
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
