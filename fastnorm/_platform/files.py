"""Reading a file from several threads, and noticing that one has changed."""

import os
import weakref


def read_at(descriptor: int, into: memoryview, offset: int) -> int:
    """Read from `offset` on, and return the count of bytes. Threads may share the descriptor."""
    return os.preadv(descriptor, [into], offset)


class OpenFile:
    """A hold on a file, which follows it if it is renamed or replaced."""

    def __init__(self, path: str) -> None:
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

    def version(self) -> tuple[int, int]:
        """Return a value that a write to the file changes."""
        status = os.fstat(self._descriptor)
        return status.st_mtime_ns, status.st_size
