"""Makes Python's cycle collector rare while a graph is built.

Nearly all that is made then stays alive, and its number alone would start passes over the whole heap.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

# Of new objects between passes. No one else would choose it, so it also tells that the setting is ours.
_RARE = 1_000_003
_usual = gc.get_threshold()[0]


def _restore() -> None:
    if gc.get_threshold()[0] == _RARE:
        gc.set_threshold(_usual)


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """Of several threads, the first in puts the setting back. One that the user makes meanwhile stays."""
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


os.register_at_fork(after_in_child=_restore)
