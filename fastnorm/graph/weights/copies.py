"""Bounds the memory that rules spend on a copy of a shared weight for each of its uses."""

from collections.abc import Hashable, Sequence

import numpy as np

from fastnorm.graph.weights.constants import address

# This many bytes cover a detector's head, whose few levels share small filters but not their batch norms.
_ALLOWANCE = 8 << 20


class WeightCopies:
    """A weight's first copy for a purpose takes its place, and is free. Further copies share an allowance.

    Equal copies count once, since they share their memory.
    """

    def __init__(self) -> None:
        self._room = _ALLOWANCE
        self._copied: set[Hashable] = set()
        self._admitted: set[Hashable] = set()

    def admit(self, purpose: str, weights: Sequence[np.ndarray], variant: Hashable = None) -> bool:
        """Count a constant that is made of these weights and `variant`, or return False if it cannot fit."""
        sources = tuple((purpose, address(weight)) for weight in weights)
        if (sources, variant) in self._admitted:
            return True
        cost = sum(weight.nbytes for weight, source in zip(weights, sources) if source in self._copied)
        if cost > self._room:
            return False
        self._room -= cost
        self._copied.update(sources)
        self._admitted.add((sources, variant))
        return True
