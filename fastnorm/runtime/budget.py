"""The one count of the memory that a model takes, against its ``memory_limit``."""

import weakref

import numpy as np

from fastnorm._native.runtime._pool import Tally

# The limit leaves out the weights, with all their folded and packed copies.
_COPIES_OF_WEIGHTS = 10


def in_bytes(count: float) -> str:
    for unit, size in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} bytes"


class Budget:
    """What has been prepared counts for as long as it lives. Each run may use the rest."""

    def __init__(self, limit: int, weight_bytes: int = 0) -> None:
        self.limit, self._allowance = limit, _COPIES_OF_WEIGHTS * weight_bytes
        self._held: dict[int, int] = {}
        self._tally = Tally()

    def left(self) -> int:
        excess = self._tally.total - self._allowance
        return self.limit - excess if excess > 0 else self.limit

    def refusal(self, size: int) -> MemoryError:
        return MemoryError(
            f"the plan needs at least {in_bytes(size + self.limit - self.left())} of memory, over the "
            f"limit of {in_bytes(self.limit)}; raise memory_limit (--memory-limit) to allow it"
        )

    def check(self, size: int) -> None:
        """Raise MemoryError unless a run may take `size` bytes."""
        if size > self.left():
            raise self.refusal(size)

    def has_room(self, size: int) -> bool:
        """Whether a new constant of `size` bytes fits."""
        return self._tally.total + size <= self.limit + self._allowance

    def hold(self, array: np.ndarray) -> None:
        owner = array.base if isinstance(array.base, np.ndarray) else array
        if owner.nbytes >= 4096 and id(owner) not in self._held:
            self._held[id(owner)] = owner.nbytes
            weakref.finalize(owner, self._release, id(owner)).atexit = False
            self._tally.add(owner.nbytes)

    def _release(self, key: int) -> None:
        self._tally.add(-self._held.pop(key))


class Room(Budget):
    """The part of a budget that is left to a run that already holds `taken` bytes."""

    def __init__(self, budget: Budget, taken: int) -> None:
        self.limit, self._budget, self.taken = budget.limit, budget, taken

    def left(self) -> int:
        return self._budget.left() - self.taken
