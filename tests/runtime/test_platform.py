"""The platform layer, and the rule that nothing else calls what only some systems have."""

import mmap
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import fastnorm
from fastnorm._platform import files, forks, mappings

PACKAGE = Path(fastnorm.__file__).parent
LAYER = PACKAGE / "_platform", PACKAGE / "_native/platform"
IN_PYTHON = re.compile(
    r"\bos\.(register_at_fork|fork|p(read|write)v?|sched_\w+|sysconf|posix_\w+|uname)\b|\bsys\.platform\b"
    r"|\b(import|from) (fcntl|posix|resource)\b|\bCDLL\b|\bmmap\.(mmap\(|[A-Z])|['\"]/?(proc|sys)/"
)
# On Windows, the long that labs takes has 32 bits.
IN_NATIVE_CODE = re.compile(
    r"\b(cimport|from) posix\b|<(sys/\w+|windows|unistd|pthread|sched|dlfcn|time|omp|cpuid|fenv)\.h>|\blabs\b"
    r"|__builtin_cpu_supports|__atomic_"
)
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists mappings")


def test_system_calls_stay_in_the_platform_layer():
    patterns = {".py": IN_PYTHON, **dict.fromkeys((".pyx", ".pxd", ".h"), IN_NATIVE_CODE)}
    strays = [
        f"{path.relative_to(PACKAGE)}: {found[0]}"
        for path in PACKAGE.rglob("*")
        if path.suffix in patterns and path.parent not in LAYER
        for found in patterns[path.suffix].finditer(path.read_text(encoding="utf-8"))
    ]
    assert strays == []


def test_a_system_without_fork_still_gets_locks(monkeypatch):
    monkeypatch.delattr(os, "register_at_fork", raising=False)
    with forks.fork_safe_lock():
        pass


@pytest.mark.parametrize("has_preadv", [True, False])
def test_reading_at_an_offset(tmp_path, monkeypatch, has_preadv):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    (path := tmp_path / "data").write_bytes(b"0123456789")
    with path.open("rb") as file:
        assert files.read_at(file.fileno(), memoryview(into := bytearray(6)), 7) == 3
        assert files.read_at(file.fileno(), memoryview(bytearray(6)), 1 << 32) == 0
    assert into[:3] == b"789"


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not rename an open file")
def test_an_open_file_sees_writes_after_a_rename(tmp_path):
    (path := tmp_path / "old").write_bytes(b"1")
    file = files.OpenFile(str(path))
    before, renamed = file.version(), path.rename(tmp_path / "new")
    assert file.version() == before
    renamed.write_bytes(b"22")
    assert file.version() != before


def span(buffer):
    start = np.frombuffer(buffer, np.uint8).ctypes.data
    return start, start + len(buffer)


@linux_only
def test_only_private_memory_without_a_file_is_anonymous():
    private, shared = (mmap.mmap(-1, 1 << 16, flags) for flags in (mmap.MAP_PRIVATE, mmap.MAP_SHARED))
    assert mappings.is_anonymous(*span(private))
    assert not mappings.is_anonymous(*span(shared))
    assert not mappings.is_anonymous(0, 1)


@linux_only
def test_a_file_is_private_until_it_is_also_mapped_for_writing(tmp_path):
    (path := tmp_path / "two words").write_bytes(bytes(1 << 16))
    with path.open("r+b") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as copy:
        start, end = span(copy)
        assert not mappings.is_anonymous(start, end)
        assert mappings.private_mapping_at(start).path == str(path.resolve())
        with mmap.mmap(file.fileno(), 0):
            assert mappings.private_mapping_at(start) is None
        path.unlink()
        assert mappings.private_mapping_at(start).is_deleted
