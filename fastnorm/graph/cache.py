"""The plans that were used last."""

import itertools
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

MOST_PLANS = 32
Entry = TypeVar("Entry")


class PlanCache(Generic[Entry]):
    """It has no lock, which a fork could leave held. Each step is one operation on a dict."""

    def __init__(self) -> None:
        # Each is the time of its last use, and an entry.
        self._entries: dict[Hashable, list[Any]] = {}
        self._clock = itertools.count()

    def get(self, key: Hashable) -> Entry | None:
        if (found := self._entries.get(key)) is None:
            return None
        found[0] = next(self._clock)
        return found[1]

    def put(self, key: Hashable, entry: Entry) -> Entry:
        self._entries[key] = [next(self._clock), entry]
        for old, _ in sorted(self._entries.copy().items(), key=lambda item: item[1][0])[:-MOST_PLANS]:
            self._entries.pop(old, None)
        return entry

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
