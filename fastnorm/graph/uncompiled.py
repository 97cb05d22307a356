"""Decides when a compiled function runs as it is written."""

import weakref
from collections.abc import Callable, Sequence

from fastnorm.graph.watching.surroundings import Surroundings
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import Watched, attributes

# After this many plans in a row that served one call each, making more is a waste.
MOST_MISSES = 8
_LONGEST_PAUSE = 256


def _tensors_of(modules: Sequence[Watched]) -> list[Tensor]:
    return [value for module in modules for value in attributes(module).values() if isinstance(value, Tensor)]


def may_record(found: Surroundings, has_tensor_arguments: bool) -> bool:
    """Return whether a call may record gradients. Most layers record none unless they are given a Tensor."""
    if any(tensor.requires_grad for tensor in found.tensors):
        return True
    if any(module._records_from_arrays() for module in found.modules):
        return True
    reaches_state = found.reflects or not found.names.isdisjoint(("parameters", "named_parameters"))
    has_tensors = has_tensor_arguments or bool(found.tensors) or found.makes_tensors
    return (has_tensors or reaches_state) and any(
        tensor.requires_grad for tensor in _tensors_of(found.modules)
    )


def marks_stay(tensors: Sequence[Tensor], modules: Sequence[Watched]) -> Callable[[], bool]:
    """Return a test, by weak references, that the same Tensors are trainable and the same Modules train."""
    weak_tensors = [weakref.ref(tensor) for tensor in (*tensors, *_tensors_of(modules))]
    weak_modules = [weakref.ref(module) for module in modules]

    def marks() -> list[object]:
        return [
            *(getattr(tensor(), "requires_grad", None) for tensor in weak_tensors),
            *(getattr(module(), "training", None) for module in weak_modules),
        ]

    before = marks()
    return lambda: marks() == before


class Recording:
    """Stands for a kind of call that records gradients."""

    misses = 0

    def __init__(self, is_current: Callable[[], bool]) -> None:
        self.is_current = is_current


class Trial:
    """Stands for a kind of call that might have recorded gradients, but did not when it was run."""

    def __init__(self, misses: int, still_holds: Callable[[], bool]) -> None:
        self.misses, self.still_holds = misses, still_holds

    def is_current(self) -> bool:
        return False


class Pause:
    """Stands for a kind of call whose plans go stale at once. Each pause is longer than the last."""

    def __init__(self, misses: int) -> None:
        self.misses, self._calls_left = misses, min(8 << min(misses - MOST_MISSES, 8), _LONGEST_PAUSE)

    def is_current(self) -> bool:
        self._calls_left -= 1
        return self._calls_left > 0
