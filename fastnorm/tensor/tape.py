"""The record of operations, along which gradients pass back."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeAlias

from fastnorm.tensor._eager import TapeEntry

if TYPE_CHECKING:
    from fastnorm.tensor.tensor import Tensor


class Leaf:
    """Keeps the gradient of a Tensor that the user marked."""

    __slots__ = ("grad", "was_bypassed")

    def __init__(self) -> None:
        self.grad: Tensor | None = None
        # Since the optimizer's last step, its layer was training but was given a plain array.
        self.was_bypassed = False


# A leaf, or an entry of the tape with the number of one of its results.
Source: TypeAlias = tuple[Leaf | TapeEntry, int]


def entries_behind(sources: list[Source | None]) -> set[TapeEntry]:
    """Returns every entry that a gradient would pass on its way back from these sources."""
    waiting, found = list(sources), set()
    while waiting:
        if (source := waiting.pop()) and isinstance(entry := source[0], TapeEntry) and entry not in found:
            found.add(entry)
            waiting += entry.sources
    return found
