"""What macOS says of the processors. Its level 0 is the performance cores; there is no affinity or quota."""

import ctypes
from collections.abc import Set


def _sysctl(name: str) -> int:
    """Return 0 for a name that this system lacks."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value


def cpu_count(_cpus: Set[int] = frozenset()) -> int:
    return _sysctl("hw.perflevel0.logicalcpu") or _sysctl("hw.logicalcpu") or 1


def memory_size() -> int:
    return _sysctl("hw.memsize")


def cache_sizes() -> dict[int, int]:
    """Return the bytes at each level. Apple's cores share an L2, which also stands for the L3 they lack."""
    whole = _sysctl("hw.perflevel0.l2cachesize") or _sysctl("hw.l2cachesize")
    siblings = _sysctl("hw.logicalcpu") // (_sysctl("hw.physicalcpu") or 1) or 1
    cores = _sysctl("hw.perflevel0.cpusperl2") // siblings or 1
    return {2: whole // cores, 3: _sysctl("hw.l3cachesize") or whole}
