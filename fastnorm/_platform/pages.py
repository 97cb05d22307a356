"""Whether memory has been written to, as Linux 6.7 and later can tell without anyone reading it.

The pages are write-protected through userfaultfd in its asynchronous mode. A write then succeeds as usual,
whoever makes it, and only clears a bit in the page table. The PAGEMAP_SCAN request looks for such pages.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import struct
import sys
import weakref

from fastnorm._platform.forks import fork_safe_lock, on_fork
from fastnorm._platform.mappings import is_anonymous

PAGE = mmap.PAGESIZE
# From linux/userfaultfd.h and linux/fs.h.
_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_API, _REGISTER, _WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_API_VERSION, _USER_MODE_ONLY, _WP_UNPOPULATED, _WP_ASYNC = 0xAA, 1, 1 << 13, 1 << 15
_REGISTER_MODE_WP, _WRITEPROTECT_MODE_WP, _CHECK_WPASYNC, _PAGE_IS_WRITTEN = 2, 1, 2, 2

_lock = fork_safe_lock()


class _PageTables:
    """This process's connection to its page tables."""

    def __init__(self) -> None:
        self._libc = ctypes.CDLL(None)
        self._libc.ioctl.argtypes = ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p
        # The kernel reports a written range here. Nothing reads it, so threads may share it.
        self._found = ctypes.create_string_buffer(24)
        self._faults = self._libc.syscall(_USERFAULTFD[platform.machine()], _USER_MODE_ONLY | os.O_CLOEXEC)
        if not self._request(self._faults, _API, _API_VERSION, _WP_ASYNC | _WP_UNPOPULATED, 0):
            if self._faults >= 0:
                os.close(self._faults)
            raise OSError("userfaultfd has no asynchronous write protection")
        self._pagemap = os.open("/proc/self/pagemap", os.O_RDONLY)
        self.watched: weakref.WeakSet[Pages] = weakref.WeakSet()

    def _request(self, descriptor: int, request: int, *fields: int) -> bool:
        """Whether the answer is zero. The kernel writes into the structure, so each request has its own."""
        packed = struct.pack(f"{len(fields)}Q", *fields)
        return self._libc.ioctl(descriptor, request, ctypes.create_string_buffer(packed)) == 0

    def protect(self, start: int, end: int) -> bool:
        registered = self._request(self._faults, _REGISTER, start, end - start, _REGISTER_MODE_WP, 0)
        return registered and self._request(
            self._faults, _WRITEPROTECT, start, end - start, _WRITEPROTECT_MODE_WP
        )

    def is_protected(self, start: int, end: int) -> bool:
        """Whether every page still is. The scan answers with a count of written ranges, or with an error."""
        where = 96, _CHECK_WPASYNC, start, end, 0, ctypes.addressof(self._found), 1, 1
        return self._request(self._pagemap, _PAGEMAP_SCAN, *where, 0, _PAGE_IS_WRITTEN, 0, _PAGE_IS_WRITTEN)


@functools.cache
def _page_tables() -> _PageTables | None:
    if sys.platform != "linux" or platform.machine() not in _USERFAULTFD:
        return None
    try:
        return _PageTables()
    except OSError:
        return None


# A child inherits no protection, and the descriptors that it inherits speak of its parent.
on_fork(in_child=_page_tables.cache_clear)


class Pages:
    """Whole pages of memory, which the caller keeps alive."""

    def __init__(self, tables: _PageTables, start: int, end: int) -> None:
        self._tables, self.start, self.end, self.was_written = tables, start, end, False

    def untouched(self) -> bool:
        # The flag is read last, since another thread sets it before it protects the pages again.
        is_protected = self._tables is _page_tables() and self._tables.is_protected(self.start, self.end)
        return is_protected and not self.was_written


def watch(start: int, end: int) -> Pages | None:
    """Start to watch the pages between two aligned addresses, or return None if that cannot be done."""
    with _lock:
        if (tables := _page_tables()) is None:
            return None
        if not tables.is_protected(start, end):
            # Files and shared memory can change without a write through this process's page tables.
            if not is_anonymous(start, end):
                return None
            # Protecting pages again erases the sign of a write, which their other watchers have yet to see.
            for watcher in tables.watched:
                watcher.was_written |= watcher.start < end and start < watcher.end
            if not (tables.protect(start, end) and tables.is_protected(start, end)):
                return None
        tables.watched.add(pages := Pages(tables, start, end))
        return pages
