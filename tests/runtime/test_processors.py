"""Cores and caches, as made-up Linux, macOS and Windows machines describe them."""

import os
import struct
from types import SimpleNamespace

import pytest

from fastnorm._native.platform import _cpu
from fastnorm._platform import linux, macos, windows
from fastnorm._platform.processors import system

CPUS = "sys/devices/system/cpu"
INTEL_HYBRID = {"sys/devices/cpu_core/cpus": "0-3,6\n", "sys/devices/cpu_atom/cpus": "4-5,7\n"}


def capacities(*values):
    return {f"{CPUS}/cpu{cpu}/cpu_capacity": f"{value}\n" for cpu, value in enumerate(values)}


def tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def test_this_machine():
    assert 1 <= system.cpu_count() <= os.cpu_count()
    assert 1 << 16 <= _cpu.L2_BYTES <= 1 << 26 and _cpu.L3_BYTES >= 1 << 19


LITTLE_AND_BIG = capacities(*[414] * 4, *[1024] * 4)
LINUX_MACHINES = {
    "one kind": (capacities(*[1024] * 8), range(8), 8),
    "one kind, with favoured cores": (capacities(*[905] * 6, 1024, 1024), range(8), 8),
    "Intel hybrid": (INTEL_HYBRID, range(8), 5),
    "Intel hybrid, masked": (INTEL_HYBRID, range(2, 6), 2),
    "Intel hybrid, masked to efficiency cores": (INTEL_HYBRID, (4, 5, 7), 3),
    "Intel hybrid, under a quota": (INTEL_HYBRID | {"sys/fs/cgroup/cpu.max": "300000 100000"}, range(8), 3),
    "little and big": (LITTLE_AND_BIG, range(8), 4),
    "little and big, masked": (LITTLE_AND_BIG, range(6), 2),
    "little and big, masked to little": (LITTLE_AND_BIG, range(3), 3),
    "two clusters of each": (capacities(718, 718, 997, 997, 731, 731, 1017, 1024), range(8), 4),
    "three kinds": (capacities(*[280] * 3, *[700] * 4, 1024), range(8), 5),
}


@pytest.mark.parametrize(("files", "mask", "expected"), LINUX_MACHINES.values(), ids=LINUX_MACHINES)
def test_linux_leaves_out_efficiency_cores(tmp_path, files, mask, expected):
    assert linux.cpu_count(set(mask), tree(tmp_path, files)) == expected


@pytest.mark.parametrize(
    ("siblings", "sharers", "l2"), [("4", "4", 2048), ("4-5", "4-5", 2048), ("4", "4-7", 512)]
)
def test_linux_gives_a_performance_cores_caches(tmp_path, siblings, sharers, l2):
    files = LITTLE_AND_BIG | {f"{CPUS}/cpu4/topology/thread_siblings_list": siblings}
    caches = [(0, 2, "128K", "0"), (4, 1, "64K", "4"), (4, 2, "2048K", sharers), (4, 3, "3072K", "0-7")]
    for cpu, level, size, shared in caches:
        for name, text in {"level": level, "size": size, "shared_cpu_list": shared}.items():
            files[f"{CPUS}/cpu{cpu}/cache/index{level}/{name}"] = f"{text}\n"
    assert linux.listed_cache_sizes(set(range(8)), tree(tmp_path, files)) == {2: l2 << 10, 3: 3 << 20}
    assert linux.listed_cache_sizes({7}, tmp_path) == {}


APPLE_SILICON = {"logicalcpu": 8, "physicalcpu": 8, "l2cachesize": 4 << 20, "perflevel1.logicalcpu": 4}
APPLE_SILICON |= {"perflevel0.logicalcpu": 4, "perflevel0.l2cachesize": 12 << 20, "perflevel0.cpusperl2": 4}
INTEL_MAC = {"logicalcpu": 12, "physicalcpu": 6, "l2cachesize": 256 << 10, "l3cachesize": 9 << 20}


@pytest.mark.parametrize(
    ("names", "count", "caches"),
    [
        (APPLE_SILICON, 4, {2: 3 << 20, 3: 12 << 20}),
        (APPLE_SILICON | {"perflevel1.name": b"Efficiency\0"}, 4, {2: 3 << 20, 3: 12 << 20}),
        (APPLE_SILICON | {"perflevel1.name": b"Performance\0"}, 8, {2: 3 << 20, 3: 12 << 20}),
        (INTEL_MAC, 12, {2: 256 << 10, 3: 9 << 20}),
        (INTEL_MAC | {"perflevel0.cpusperl2": 2}, 12, {2: 256 << 10, 3: 9 << 20}),
    ],
)
def test_macos(monkeypatch, names, count, caches):
    def sysctlbyname(name, into, size, *_):
        if (value := names.get(name.decode().removeprefix("hw."))) is None:
            return -1
        into.raw = value = value if isinstance(value, bytes) else struct.pack("<I", value)
        size._obj.value = len(value)
        return 0

    monkeypatch.setattr(macos.ctypes, "CDLL", lambda _: SimpleNamespace(sysctlbyname=sysctlbyname))
    assert (macos.cpu_count(), macos.cache_sizes()) == (count, caches)


def core(efficiency_class, mask, group=0):
    return struct.pack("<IIBB20xHQH6x", 0, 48, 0, efficiency_class, 1, mask, group)


def cache(level, size, mask):
    return struct.pack("<IIBBHII18xHQH6x", 2, 56, level, 8, 64, size, 0, 1, mask, 0)


@pytest.mark.parametrize(
    ("mask", "rate_control", "count", "l2"),
    [
        (0xFF, (0, 0), 4, 1280),
        (0x3E, (0, 0), 3, 1280),
        (0x70, (0, 0), 3, 2048),
        pytest.param(0xFF, (0x5, 2500), 2, 1280, id="a hard cap"),
        pytest.param(0xFF, (0x11, 3000 << 16 | 100), 3, 1280, id="a least and a most"),
        pytest.param(0xFF, (0x3, 5), 4, 1280, id="a weight"),
    ],
)
def test_windows(monkeypatch, mask, rate_control, count, l2):
    records = [
        core(1, 0x3),
        core(1, 0xC),
        *(core(0, 1 << cpu) for cpu in range(4, 8)),
        core(2, 0xF0, group=1),
    ]
    records += cache(1, 48 << 10, 0x3), cache(2, 1280 << 10, 0x3), cache(2, 2048 << 10, 0xF0)
    monkeypatch.setattr(windows, "_topology", lambda: b"".join([*records, cache(3, 12 << 20, 0xFF)]))
    monkeypatch.setattr(windows, "_affinity", lambda: struct.pack("<QH6x", mask, 0))
    monkeypatch.setattr(windows, "_rate_control", lambda: struct.pack("<II", *rate_control))
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert (windows.cpu_count(), windows.cache_sizes()) == (count, {2: l2 << 10, 3: 12 << 20})
