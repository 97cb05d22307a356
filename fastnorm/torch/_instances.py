"""Keeps a segment's plans apart for each instance of the model, that is, for each set of weights."""

import weakref
from collections.abc import Sequence
from functools import partial

import torch

from fastnorm.graph.cache import PlanCache
from fastnorm.graph.plan import Plan
from fastnorm.torch._weights import WeightWatch

# Weights that change twice running within this many calls cost more to pack than that saves.
_FEWEST_CALLS = 4
# They are then read at each call, for this many calls at first, and twice as many each further time.
_FIRST_PATIENCE = 32


class Instance:
    """The plans for one set of weights. Those at the places `live` are inputs, as are the exposed ones."""

    def __init__(self, weights: Sequence[torch.Tensor], live: Sequence[int]) -> None:
        self.watched = sorted(set(range(len(weights))).difference(live))
        self.watch = WeightWatch([weights[at] for at in self.watched])
        self.constants = {self.watched[at]: array for at, array in self.watch.arrays.items()}
        self.live = [at for at in range(len(weights)) if at not in self.constants]
        # Each plan comes with the bits of the float inputs that it takes as constants, by their places.
        self.plans: tuple[tuple[Plan, dict[int, bytes]], ...] = ()
        self.calls = 0
        self.failures: PlanCache[str] = PlanCache()  # by the inputs' shapes, and the numbers
        self.references: list[weakref.ref[torch.Tensor]] = []


class Instances:
    """Finds the instance for a call's weights, and drops those whose weights have changed or died."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], Instance] = {}
        self._live: list[int] = []
        self._was_short_lived = False
        self._patience, self._calls_left = _FIRST_PATIENCE, 0

    def find(self, weights: Sequence[torch.Tensor]) -> Instance:
        if self._live:
            self._calls_left -= 1
            if self._calls_left < 0:
                self._live, self._known, self._patience = [], {}, 2 * self._patience
        watched = self._watched(weights)
        if instance := self._known.get(key := tuple(map(id, watched))):
            if not (changed := instance.watch.changed(watched)):
                instance.calls += 1
                return instance
            self._drop(key, [instance.watched[at] for at in changed])
        instance = Instance(weights, self._live)
        key = tuple(id(weights[at]) for at in instance.watched)
        instance.references = [
            weakref.ref(weights[at], partial(self._drop, key, instance.watched)) for at in instance.watched
        ]
        self._known[key] = instance
        return instance

    def _watched(self, weights: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        live = set(self._live)
        return [weight for at, weight in enumerate(weights) if at not in live] if live else weights

    def _drop(self, key: tuple[int, ...], changed: Sequence[int], *_: object) -> None:
        if instance := self._known.pop(key, None):
            is_short_lived = instance.calls < _FEWEST_CALLS
            if is_short_lived and self._was_short_lived:
                self._live, self._known = sorted({*self._live, *changed}), {}
                self._calls_left = self._patience
            self._was_short_lived = is_short_lived
