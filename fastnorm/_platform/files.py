"""Reading a file from several threads, and noticing that one has changed."""

import os
import sys
import weakref

if sys.platform == "win32":
    from fastnorm._platform import windows

# macOS and Windows refuse to read some gibibytes at once.
_LONGEST_READ = 1 << 30


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    """Read from `offset` on, and return the count of bytes, which may fall short.

    Threads may share the descriptor, but must not rely on its position from then on.
    """
    into = into[:_LONGEST_READ]
    if sys.platform == "win32":
        return windows.read_at(descriptor, into, offset)
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [into], offset)
    # A Python that was built for macOS 10 has no preadv.
    data = os.pread(descriptor, len(into), offset)
    into[: len(data)] = data
    return len(data)


class OpenFile:
    """A hold on a file, which follows it if it is renamed or replaced."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def version(self) -> tuple[int, int]:
        """Return a value that a write to the file changes."""
        status = os.fstat(self._descriptor)
        return status.st_mtime_ns, status.st_size
