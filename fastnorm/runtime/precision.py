"""Which algorithms this thread may use that round differently from plain sums."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

PRECISIONS = ("high", "default", "fast", "int8")  # from the finest to the coarsest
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
def no_coarser_than(precision: str) -> Iterator[None]:
    """Within this context, that precision holds in place of any that rounds more."""
    before = demand.precision
    demand.precision = min(before, precision, key=PRECISIONS.index)
    try:
        yield
    finally:
        demand.precision = before
