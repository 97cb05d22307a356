"""Makes Python's cycle collector rare while a graph is built.

Nearly all that is made then stays alive, and its number alone would start passes over the whole heap.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from fastnorm._platform.forks import on_fork

# The count of new objects between passes. No one else would choose it, so it also marks the setting as ours.
_RARE = 1_000_003
_usual = gc.get_threshold()[0]


def _restore() -> None:
    if gc.get_threshold()[0] == _RARE:
        gc.set_threshold(_usual)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of several threads, the first in restores the setting, unless the user has changed it meanwhile."""
    global _usual
    if not 0 < (threshold := gc.get_threshold()[0]) < _RARE:
        yield
        return
    try:
        _usual = threshold
        gc.set_threshold(_RARE)
        yield
    finally:
        _restore()


on_fork(in_child=_restore)
