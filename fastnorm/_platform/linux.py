"""What Linux says of the machine and of this process's share of it. `root` is "/", except in tests."""

import functools
import math
import os
import sys
from collections.abc import Iterator, Set
from contextlib import suppress
from pathlib import Path

_CPUS = "sys/devices/system/cpu"
# Python has no names for glibc's _SC_LEVEL2_CACHE_SIZE and _SC_LEVEL3_CACHE_SIZE.
_GLIBC_CACHES = {2: 191, 3: 194}


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def _number(path: Path) -> int:
    """Return 0 if it cannot be read. Sizes are in kibibytes, and end in K."""
    digits = _text(path).strip().removesuffix("K")
    return int(digits) if digits.isdecimal() else 0


def _cpu_list(path: Path) -> set[int]:
    """Read a list such as ``0-3,8``."""
    spans = [span.split("-") for span in _text(path).replace(",", " ").split()]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def _affinity() -> Set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _without_efficiency_cores(cpus: Set[int], root: Path) -> Set[int]:
    """If there are only efficiency cores, they all stay."""
    if intel_performance_cores := _cpu_list(root / "sys/devices/cpu_core/cpus"):
        return cpus & intel_performance_cores or cpus
    capacities = {cpu: _number(root / _CPUS / f"cpu{cpu}/cpu_capacity") for cpu in cpus}
    # Of three kinds of core only the slowest is left out, and cores of one kind differ a little.
    least = min(1.25 * min(capacities.values()), 0.8 * max(capacities.values()))
    return {cpu for cpu, capacity in capacities.items() if capacity >= least}


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and those above it, in versions 1 and 2."""
    groups = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").split("\n")]
    paths = [group[2] for group in groups if len(group) == 3 and {"", controller} & set(group[1].split(","))]
    for path in [Path(path.lstrip("/")) for path in ["", *paths]]:
        yield from (path, *path.parents)


def _cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quotas that hold for this process, in CPUs."""
    mount = root / "sys/fs/cgroup"
    for folder in _cgroups(root, "cpu"):
        limits = [_words(mount / folder / "cpu.max")]
        for controller in (mount / "cpu" / folder, mount / "cpu,cpuacct" / folder):
            limits.append(_words(controller / "cpu.cfs_quota_us") + _words(controller / "cpu.cfs_period_us"))
        for limit in limits:
            if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                yield int(limit[0]) / int(limit[1])


@functools.cache
def cgroup_memory_limits(root: Path) -> tuple[int, ...]:
    """They are read once, since that takes longer than loading a small model."""
    mount = root / "sys/fs/cgroup"
    files = [
        file
        for folder in _cgroups(root, "memory")
        for file in (mount / folder / "memory.max", mount / "memory" / folder / "memory.limit_in_bytes")
    ]
    return tuple(filter(None, map(_number, files)))


if sys.platform != "win32":
    import resource

    def memory_size() -> int:
        """Return the least of the machine's memory, the cgroups' limits and the address space's, in bytes."""
        limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *cgroup_memory_limits(Path("/"))]
        address_space, _ = resource.getrlimit(resource.RLIMIT_AS)
        return min(limits if address_space == resource.RLIM_INFINITY else [*limits, address_space])


def cpu_count(cpus: Set[int] = frozenset(), root: Path = Path("/")) -> int:
    """Return how many of `cpus`, or else of those in the affinity mask, are worth a thread."""
    return min(
        [len(_without_efficiency_cores(cpus or _affinity(), root)), *map(math.ceil, _cpu_quotas(root))]
    )


def listed_cache_sizes(cpus: Set[int], root: Path) -> dict[int, int]:
    """Return a performance core's caches. Of a shared L2, it is that core's part."""
    cpu = root / _CPUS / f"cpu{min(_without_efficiency_cores(cpus, root))}"
    siblings = len(_cpu_list(cpu / "topology/thread_siblings_list")) or 1
    sizes = {}
    for cache in cpu.glob("cache/index*"):
        if (level := _number(cache / "level")) > 1 and (size := _number(cache / "size") << 10):
            cores = len(_cpu_list(cache / "shared_cpu_list")) // siblings if level == 2 else 1
            sizes[level] = size // max(cores, 1)
    return sizes


def cache_sizes() -> dict[int, int]:
    """Return the bytes at each level. glibc on x86 asks the processor, which works in a sandbox too."""
    with suppress(OSError):  # other C libraries refuse these names
        if os.sysconf(_GLIBC_CACHES[2]) > 0:
            return {level: max(os.sysconf(name), 0) for level, name in _GLIBC_CACHES.items()}
    return listed_cache_sizes(_affinity(), Path("/"))
