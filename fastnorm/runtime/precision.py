"""Whether this thread may use algorithms that round differently from plain sums."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

PRECISIONS = ("high", "default")


class _Demand(threading.local):
    is_high = False


demand = _Demand()


@contextmanager
def at_precision(name: str) -> Iterator[None]:
    """It reaches every layer and function that is called inside. The higher of two holds."""
    before, demand.is_high = demand.is_high, demand.is_high or name == "high"
    try:
        yield
    finally:
        demand.is_high = before
