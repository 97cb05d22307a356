"""The size of the pool that results and scratch are taken from."""

import os

from fastnorm._native.runtime import _pool

CACHE_LINE = 64

held_bytes = _pool.held_bytes


def release_memory() -> None:
    """Give back to the system the idle buffers that fastnorm keeps for later results.

    They never exceed 256 MiB, or ``FASTNORM_POOL_MB``. Arrays in use are not affected.

    Examples
    --------
    >>> fn.release_memory()
    >>> fn.runtime_info()["pool_bytes"]
    0
    """
    _pool.release()


_megabytes = os.environ.get("FASTNORM_POOL_MB", "").strip() or "256"
if not _megabytes.isdecimal():
    raise ValueError(f"FASTNORM_POOL_MB must be a whole number of MiB, not {_megabytes!r}")
_pool.set_limit(min(int(_megabytes), 1 << 30) << 20)
