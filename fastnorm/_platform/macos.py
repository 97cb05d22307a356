"""What macOS says of the processors. Its level 0 is the fastest cores; there is no affinity or quota."""

import ctypes
from collections.abc import Set


def _read(name: str) -> bytes:
    """Return no bytes for a name that this system lacks."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(
        name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t(0)
    )
    return b"" if failed else value.raw[: size.value]


def _sysctl(name: str) -> int:
    return int.from_bytes(_read(name), "little")


def cpu_count(_cpus: Set[int] = frozenset()) -> int:
    """An M5 Pro's level 0 is its few "Super" cores, and its "Performance" cores come after them."""
    levels = [0, 1] if _read("hw.perflevel1.name").startswith(b"Performance") else [0]
    return (
        sum(_sysctl(f"hw.perflevel{level}.logicalcpu") for level in levels) or _sysctl("hw.logicalcpu") or 1
    )


def memory_size() -> int:
    return _sysctl("hw.memsize")


def cache_sizes() -> dict[int, int]:
    """Return the bytes at each level. Apple's cores share an L2, which also stands for the L3 they lack."""
    whole = _sysctl("hw.perflevel0.l2cachesize") or _sysctl("hw.l2cachesize")
    siblings = _sysctl("hw.logicalcpu") // (_sysctl("hw.physicalcpu") or 1) or 1
    cores = _sysctl("hw.perflevel0.cpusperl2") // siblings or 1
    return {2: whole // cores, 3: _sysctl("hw.l3cachesize") or whole}
