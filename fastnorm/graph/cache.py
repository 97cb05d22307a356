"""Keeps the plans that were used last."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

MOST_PLANS = 32
Entry = TypeVar("Entry")


@dataclass(slots=True)
class _Cached(Generic[Entry]):
    last_use: int
    entry: Entry


class PlanCache(Generic[Entry]):
    """An LRU cache. It has no lock, which a fork could leave held. Each step is one operation on a dict."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Cached[Entry]] = {}
        self._clock = itertools.count()

    def get(self, key: Hashable) -> Entry | None:
        if (found := self._entries.get(key)) is None:
            return None
        found.last_use = next(self._clock)
        return found.entry

    def put(self, key: Hashable, entry: Entry) -> Entry:
        self._entries[key] = _Cached(next(self._clock), entry)
        for old, _ in sorted(self._entries.copy().items(), key=lambda item: item[1].last_use)[:-MOST_PLANS]:
            self._entries.pop(old, None)
        return entry

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
