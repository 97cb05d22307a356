"""The pass that takes gradients back through the tape."""

import heapq
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import compress, islice
from typing import TypeAlias

import numpy as np

from fastnorm.launch.elementwise.large_arrays import cast, of_elements
from fastnorm.operators.base import Operator, Options, sum_to_shape
from fastnorm.operators.shapes import SliceGradient
from fastnorm.replay import cached
from fastnorm.tensor._eager import TapeEntry
from fastnorm.tensor.tape import Leaf, Source, entries_behind

_Gradient: TypeAlias = np.ndarray | SliceGradient
# An operator with several results has a tuple of them and of their gradients.
_Arrays: TypeAlias = np.ndarray | tuple[np.ndarray | None, ...] | None


def _differentiate(
    operator: Operator[Options],
    options: Options,
    wanted: Sequence[bool],
    grad: _Arrays,
    result: _Arrays,
    saved: object,
    *inputs: np.ndarray,
) -> tuple[_Gradient | None, ...]:
    """Returns the gradient of each input that wants one, with that input's shape and dtype."""
    assert operator.gradient is not None
    if operator.saving:
        found = operator.gradient(options, grad, result, *inputs, saved=saved)
    else:
        found = operator.gradient(options, grad, result, *inputs)
    passed = []
    for x, dx in compress(zip(inputs, found), wanted):
        dx = dx() if callable(dx) else dx
        fits = type(dx) is np.ndarray and dx.shape == x.shape and dx.dtype is x.dtype
        if not (fits or dx is None or type(dx) is SliceGradient):
            dx = sum_to_shape(dx if isinstance(dx, np.ndarray) else np.asarray(dx), x.shape)
            dx = dx if dx.dtype == x.dtype else cast(dx, x.dtype)
        passed.append(dx)
    return tuple(passed)


@lru_cache(256)
def _replaying(
    operator: Operator[Options], options: Options, wanted: tuple[bool, ...], lengths: tuple[int, ...]
) -> Callable[..., tuple[_Gradient | None, ...]]:
    """Puts `_differentiate` behind the call cache, which takes no tuple of arrays.

    The tuples come spread out, and `lengths` has theirs, or 0 for an argument that is no tuple.
    """

    def differentiate(*arrays: np.ndarray) -> tuple[_Gradient | None, ...]:
        rest = iter(arrays)
        grad, result, saved = [tuple(islice(rest, length)) if length else next(rest) for length in lengths]
        return _differentiate(operator, options, wanted, grad, result, saved, *rest)

    return cached(differentiate)


def _is_hashable(options: object) -> bool:
    """Options may hold a list of the caller's."""
    try:
        hash(options)
    except TypeError:
        return False
    return True


def _input_gradients(entry: TapeEntry, grads: dict[int, np.ndarray]) -> list[tuple[Source, _Gradient]]:
    """Returns the gradients of the inputs that want one, and frees what the entry saved."""
    operator, result, sources = entry.operator, entry.result, entry.sources
    grad = tuple(map(grads.get, range(len(result)))) if isinstance(result, tuple) else grads[0]
    wanted, given = tuple([source is not None for source in sources]), (grad, result, entry.saved)
    if operator.replays_gradient and _is_hashable(entry.options):
        lengths = tuple([len(part) if isinstance(part, tuple) else 0 for part in given])
        arrays = [array for part in given for array in (part if isinstance(part, tuple) else (part,))]
        found = _replaying(operator, entry.options, wanted, lengths)(*arrays, *entry.inputs)
    else:
        found = _differentiate(operator, entry.options, wanted, grad, result, entry.saved, *entry.inputs)
    entry.release()
    return [(source, dx) for source, dx in zip(filter(None, sources), found) if dx is not None]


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
