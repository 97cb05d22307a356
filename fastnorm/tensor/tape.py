"""The record of operations, and the pass that takes gradients back through it."""

import heapq
import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fastnorm.arrays.region import placeholder
from fastnorm.launch.elementwise.large_arrays import cast, of_elements
from fastnorm.operators.base import Operator, sum_to_shape
from fastnorm.tensor.modes import modes

_numbers = itertools.count()
_placeholder = lru_cache(256)(placeholder)


def _outline(array: np.ndarray) -> np.ndarray:
    return _placeholder(array.shape, array.dtype)


class Leaf:
    """Where the gradient of a Tensor that the user marked is kept."""

    __slots__ = ("grad", "was_bypassed")

    def __init__(self) -> None:
        self.grad: Any = None
        # Since the optimizer's last step, its layer was training but was given a plain array.
        self.was_bypassed = False


# A leaf, or a step with the number of one of its results.
Source = tuple[Any, int]


class Step:
    __slots__ = ("inputs", "number", "operator", "options", "result", "saved", "sources")

    def __init__(
        self,
        operator: Operator,
        options: Any,
        inputs: Sequence[Any],
        sources: Sequence[Source | None],
        result: Any,
        saved: object = None,
    ) -> None:
        self.operator, self.options, self.sources, self.number = operator, options, sources, next(_numbers)
        self.saved = saved
        modes.has_recorded = True
        self.inputs: Sequence[Any] = (
            inputs if operator.keeps_inputs else [None if one is None else _outline(one) for one in inputs]
        )
        keeps_result = operator.keeps_result or (operator.takes_activation and options.activation)
        self.result = result if keeps_result else _outline(result)

    def gradients(self, grads: dict[int, np.ndarray]) -> list[tuple[Source, np.ndarray]]:
        """Of the inputs that want one. This frees what the step saved."""
        assert self.operator.gradient is not None
        several = isinstance(self.result, tuple)
        grad = tuple(map(grads.get, range(len(self.result)))) if several else grads[0]
        if self.operator.saving:
            found = self.operator.gradient(self.options, grad, self.result, *self.inputs, saved=self.saved)
        else:
            found = self.operator.gradient(self.options, grad, self.result, *self.inputs)
        passed = []
        for source, x, dx in zip(self.sources, self.inputs, found):
            if source is not None and dx is not None:
                dx = dx() if callable(dx) else dx
                if type(dx) is not np.ndarray or dx.shape != x.shape or dx.dtype is not x.dtype:
                    dx = sum_to_shape(np.asarray(dx), x.shape)
                    dx = dx if dx.dtype == x.dtype else cast(dx, x.dtype)
                passed.append((source, dx))
        self.inputs, self.result, self.sources, self.options, self.saved = (), None, (), None, None
        return passed


def _check_unused(start: Any) -> None:
    waiting, seen = [start], set()
    while waiting:
        if isinstance(step := waiting.pop(), Step) and step not in seen:
            if step.result is None:
                raise RuntimeError(
                    f"backward: an earlier call passed this {step.operator.name} and freed what it saved; "
                    "compute the result again, or detach the Tensor"
                )
            seen.add(step)
            waiting += [source[0] for source in step.sources if source]


def backward(start: Source, grad: np.ndarray) -> dict[Leaf, np.ndarray]:
    """The gradient of each leaf. Steps are passed from the latest to the earliest."""
    _check_unused(start[0])
    sums: dict[Any, dict[int, np.ndarray]] = {}
    latest: list[tuple[int, Step]] = []

    def add(source: Source, grad: np.ndarray) -> None:
        owner, index = source
        if owner not in sums and isinstance(owner, Step):
            heapq.heappush(latest, (-owner.number, owner))
        grads = sums.setdefault(owner, {})
        grads[index] = np.asarray(of_elements(np.add, grads[index], grad)) if index in grads else grad

    add(start, grad)
    with np.errstate(all="ignore"):
        while latest:
            _, step = heapq.heappop(latest)
            for passed in step.gradients(sums.pop(step)):
                add(*passed)
    return {leaf: grads[0] for leaf, grads in sums.items()}
