"""The plans that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

MOST_PLANS = 32
Entry = TypeVar("Entry")


class PlanCache(Generic[Entry]):
    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Entry | None:
        with self._lock:
            if (entry := self._entries.get(key)) is not None:
                self._entries.move_to_end(key)
            return entry

    def put(self, key: Hashable, entry: Entry) -> Entry:
        with self._lock:
            self._entries[key] = entry
            if len(self._entries) > MOST_PLANS:
                self._entries.popitem(last=False)
        return entry

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()
