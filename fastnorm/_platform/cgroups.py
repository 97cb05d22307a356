"""The limits that Linux's control groups put on this process. Other systems have none."""

import os
from collections.abc import Iterator
from pathlib import Path


def _text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""


def _words(path: Path) -> list[str]:
    return _text(path).split()


def cpu_quotas(root: Path) -> Iterator[float]:
    """Yield the quotas, in CPUs, of this process's cgroup and of those above it, in versions 1 and 2."""
    mount = root / "sys/fs/cgroup"
    groups = [line.split(":", 2) for line in _text(root / "proc/self/cgroup").split("\n")]
    paths = [group[2] for group in groups if len(group) == 3 and {"", "cpu"} & set(group[1].split(","))]
    for path in [Path(path.lstrip("/")) for path in ["", *paths]]:
        for folder in (path, *path.parents):
            limits = [_words(mount / folder / "cpu.max")]
            for controller in (mount / "cpu" / folder, mount / "cpu,cpuacct" / folder):
                limits.append(
                    _words(controller / "cpu.cfs_quota_us") + _words(controller / "cpu.cfs_period_us")
                )
            for limit in limits:
                if len(limit) == 2 and all(word.isdecimal() and int(word) for word in limit):
                    yield int(limit[0]) / int(limit[1])
