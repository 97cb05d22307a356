"""Decides how many threads the kernels use."""

import os
import re
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import TypeVar, TypeVarTuple

from fastnorm._imports import threadpoolctl
from fastnorm._native.runtime import _team
from fastnorm._platform.forks import on_fork
from fastnorm._platform.processors import system

_Result = TypeVar("_Result")
_Arguments = TypeVarTuple("_Arguments")
_CPUS = system.cpu_count(_team.bound_cpus())


class _Controller(threadpoolctl.LibController):
    """Lets ``threadpool_limits`` hold the calling thread's kernels, as it holds other users of OpenMP.

    OpenMP's own count will not do: PyTorch sets it for itself, and ours may be above it.
    """

    user_api, internal_api = "openmp", "fastnorm"
    filename_prefixes, check_symbols = ("_team.",), ("PyInit__team",)

    def get_num_threads(self) -> int:
        return _team.size()

    def set_num_threads(self, num_threads: int) -> None:
        _team.set_limit(num_threads)

    def get_version(self) -> None:
        return None


def default_count(environ: Mapping[str, str], cpus: int) -> int:
    if ours := environ.get("FASTNORM_NUM_THREADS", "").strip():
        if not (ours.isdecimal() and 1 <= int(ours) <= _team.MAX_THREADS):
            raise ValueError(f"FASTNORM_NUM_THREADS must be from 1 to {_team.MAX_THREADS}, not {ours!r}")
        return int(ours)
    # A list gives a count for each level of nesting. Like OpenMP, ignore what cannot be read.
    outermost = environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if outermost.isdecimal() and int(outermost):
        return min(int(outermost), _team.MAX_THREADS)
    return min(cpus, _team.MAX_THREADS)


def openmp_stack_bytes(environ: Mapping[str, str]) -> int:
    """Return the size of stack that OpenMP has been told to give its threads, or 0."""
    for name in ("OMP_STACKSIZE", "GOMP_STACKSIZE"):
        if size := re.fullmatch(r"\s*(\d{1,10})\s*([BKMG]?)\s*", environ.get(name, "").upper()):
            return int(size[1]) << 10 * "BKMG".index(size[2] or "K")
    return 0


def count_without_openmp() -> int:
    """Return the default count as it would be without OMP_NUM_THREADS, or 0 if that is not what decides."""
    environ = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    if len(environ) == len(os.environ) or get_num_threads() != default_count(os.environ, _CPUS):
        return 0
    return default_count(environ, _CPUS)


def set_num_threads(n: int) -> None:
    """Set the most threads that each kernel uses, for the whole process. Results do not depend on it.

    Parameters
    ----------
    n : int
        The number of threads, from 1 to 256. :doc:`threads` gives the default.

    Examples
    --------
    >>> before = fn.get_num_threads()
    >>> fn.set_num_threads(1)
    >>> fn.get_num_threads()
    1
    >>> fn.set_num_threads(before)
    """
    if isinstance(n, bool) or not isinstance(n, Integral):
        raise TypeError(f"set_num_threads: n must be an integer, not {n!r}")
    if not 1 <= n <= _team.MAX_THREADS:
        raise ValueError(f"set_num_threads: n must be from 1 to {_team.MAX_THREADS}, not {n}")
    _team.set_size(n)


def get_num_threads() -> int:
    """Return the most threads that a kernel uses.

    Returns
    -------
    int
        The count that :func:`set_num_threads` sets, or a lower one within ``threadpool_limits``.

    Examples
    --------
    >>> from threadpoolctl import threadpool_limits
    >>> with threadpool_limits(1):
    ...     fn.get_num_threads()
    1
    """
    return _team.size()


def on_threads(count: int, function: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
    """Call `function` with a team of `count`, whatever the process's is. Other callers keep theirs."""
    before = _team.swap_own_size(count)
    try:
        return function(*arguments)
    finally:
        _team.swap_own_size(before)


threadpoolctl.register(_Controller)
OPENMP: bool = _team.OPENMP
set_num_threads(default_count(os.environ, _CPUS))
_team.set_openmp_stack(openmp_stack_bytes(os.environ))
# libgomp in a forked child would wait forever for its parent's threads.
on_fork(before=_team.stop_threads)
