"""Lays a model's packed weights side by side, so that even its small layers lie in huge pages.

A decoder reads each weight once for a token. In small pages it waits for the page tables as well.
A huge page also takes far less time to get than the small ones that it stands for.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from fastnorm._native.runtime import _pool
from fastnorm.runtime.memory import CACHE_LINE

# The pool gives huge pages to an array of this size.
_HUGE_PAGE = 2 << 20
# Pages take memory only once they are written, so a chunk wastes less than one huge page.
_CHUNK = 16 * _HUGE_PAGE


class _Filling(threading.local):
    pages: "WeightPages | None" = None


_filling = _Filling()


class WeightPages:
    """A chunk lasts for as long as any array in it does."""

    def __init__(self, weight_bytes: int) -> None:
        self._pays = weight_bytes >= 2 * _HUGE_PAGE
        self._rest = np.empty(0, np.uint8)

    @contextmanager
    def in_use(self) -> Iterator[None]:
        before, _filling.pages = _filling.pages, self if self._pays else None
        try:
            yield
        finally:
            _filling.pages = before

    def take(self, size: int) -> np.ndarray:
        if size > self._rest.size:
            self._rest = _pool.empty((_CHUNK,), self._rest.dtype)
        taken, self._rest = self._rest[:size], self._rest[size + -size % CACHE_LINE :]
        return taken


def in_weight_pages(count: int, dtype: np.dtype) -> np.ndarray | None:
    """Return a vector that starts on a cache line, or None if it had better have memory of its own."""
    size, pages = count * dtype.itemsize, _filling.pages
    return pages.take(size).view(dtype) if pages and size < _HUGE_PAGE else None
