"""Which algorithms this thread may use that round differently from plain sums."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

PRECISIONS = ("high", "default", "fast", "int8")
# "int8" does all that "fast" does, except where it multiplies bytes instead.
QUANTIZING = ("fast", "int8")


class _Demand(threading.local):
    precision = "default"


demand = _Demand()


def effective(precision: str) -> str:
    """A call that asks for the default follows the function around it. Otherwise the higher holds."""
    around = demand.precision
    return around if around == "high" or precision == "default" else precision


@contextmanager
def at_precision(precision: str) -> Iterator[None]:
    """The precision reaches every layer and function that is called inside."""
    before, demand.precision = demand.precision, effective(precision)
    try:
        yield
    finally:
        demand.precision = before


@contextmanager
def without_fast() -> Iterator[None]:
    """Within this context, the default holds in place of "fast" and "int8"."""
    before = demand.precision
    demand.precision = "default" if before in QUANTIZING else before
    try:
        yield
    finally:
        demand.precision = before
