"""The record of operations, and the pass that takes gradients back through it."""

from __future__ import annotations

import heapq
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastnorm.launch.elementwise.large_arrays import cast, of_elements
from fastnorm.operators.base import sum_to_shape
from fastnorm.operators.shapes import SliceGradient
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
_Gradient: TypeAlias = np.ndarray | SliceGradient


def _input_gradients(entry: TapeEntry, grads: dict[int, np.ndarray]) -> list[tuple[Source, _Gradient]]:
    """Returns the gradients of the inputs that want one, and frees what the entry saved."""
    operator, result, inputs = entry.operator, entry.result, entry.inputs
    assert operator.gradient is not None
    grad = tuple(map(grads.get, range(len(result)))) if isinstance(result, tuple) else grads[0]
    if operator.saving:
        found = operator.gradient(entry.options, grad, result, *inputs, saved=entry.saved)
    else:
        found = operator.gradient(entry.options, grad, result, *inputs)
    passed = []
    for source, x, dx in zip(entry.sources, inputs, found):
        if source is not None and dx is not None:
            dx = dx() if callable(dx) else dx
            fits = type(dx) is np.ndarray and dx.shape == x.shape and dx.dtype is x.dtype
            if not (fits or type(dx) is SliceGradient):
                dx = sum_to_shape(np.asarray(dx), x.shape)
                dx = dx if dx.dtype == x.dtype else cast(dx, x.dtype)
            passed.append((source, dx))
    entry.release()
    return passed


def entries_behind(sources: list[Source | None]) -> set[TapeEntry]:
    """Returns every entry that a gradient would pass on its way back from these sources."""
    waiting, found = list(sources), set()
    while waiting:
        if (source := waiting.pop()) and isinstance(entry := source[0], TapeEntry) and entry not in found:
            found.add(entry)
            waiting += entry.sources
    return found


def backward(start: Source, grad: np.ndarray) -> dict[Leaf, np.ndarray]:
    """Returns the gradient of each leaf. Entries are passed from the latest to the earliest."""
    if spent := [entry for entry in entries_behind([start]) if entry.result is None]:
        name = max(spent, key=lambda entry: entry.number).operator.name
        raise RuntimeError(
            f"backward: an earlier call passed this {name} and freed what it saved; "
            "compute the result again, or detach the Tensor"
        )
    sums: dict[Leaf | TapeEntry, dict[int, np.ndarray]] = {}
    latest: list[tuple[int, TapeEntry]] = []
    # Nothing else refers to the sums of these, so they may be added to in place.
    private: set[Source] = set()

    def add(source: Source, grad: _Gradient) -> None:
        owner, index = source
        if owner not in sums and isinstance(owner, TapeEntry):
            heapq.heappush(latest, (-owner.number, owner))
        grads = sums.setdefault(owner, {})
        if isinstance(grad, SliceGradient):
            if source in private:
                return grad.add_to(grads[index])
            private.add(source)
            grad = grad.whole()
        grads[index] = np.asarray(of_elements(np.add, grads[index], grad)) if index in grads else grad

    add(start, grad)
    with np.errstate(all="ignore"):
        while latest:
            _, entry = heapq.heappop(latest)
            for passed in _input_gradients(entry, sums.pop(entry)):
                add(*passed)
    return {leaf: grads[0] for leaf, grads in sums.items() if isinstance(leaf, Leaf)}
