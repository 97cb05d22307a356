"""Runs a model's contents: checks a feed, and finds or prepares the plans that take it."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import choice, integer, real_array
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.plan import Plan
from fastnorm.graph.plan.native import Timing
from fastnorm.graph.shelf import Shelf
from fastnorm.onnx._file import Contents, Source, read
from fastnorm.onnx._stages import Stage, Stages, Start, first_start
from fastnorm.runtime.budget import Budget
from fastnorm.runtime.precision import PRECISIONS, at_precision

Feed = Mapping[str, ArrayLike]
Arrays = list[np.ndarray]


def _weight_bytes(contents: Contents) -> int:
    attributes = [one for step in contents.steps for one in step.attributes.values()]
    arrays = {
        id(one): one for one in (*contents.weights.values(), *attributes) if isinstance(one, np.ndarray)
    }
    inner = sum(_weight_bytes(one) for one in attributes if isinstance(one, Contents))
    return inner + sum(one.nbytes for one in arrays.values())


class Engine:
    def __init__(self, contents: Contents, memory_limit: int, precision: str) -> None:
        self.precision, self.shelf = precision, Shelf(weight_bytes := _weight_bytes(contents))
        self.contents, self.budget = contents, Budget(memory_limit, weight_bytes)
        self.input_names = tuple(name for name in contents.inputs if name not in contents.weights)
        # By the outputs and the inputs of a call: the inputs in the file's order, and the first stages.
        self._routes: PlanCache[tuple[list[str], Stages]] = PlanCache()

    @classmethod
    def load(cls, source: Source, memory_limit: int, precision: str) -> Self:
        choice("load", "precision", precision, PRECISIONS)
        memory_limit = integer("load", "memory_limit", memory_limit, 0, sys.maxsize)
        engine = cls(read(source), memory_limit, precision)
        engine.shelf.adopt(engine.contents.weights.values())
        return engine

    def whole_contents(self) -> Contents:
        """With copies of the weights that the shelf may drop."""
        with self.shelf.open():
            weights = self.contents.weights.items()
            copies = {name: one.copy() if self.shelf.may_drop(one) else one for name, one in weights}
        return self.contents._replace(weights=copies)

    def run(self, wanted: Sequence[str] | None, feed: Feed) -> Arrays:
        # A plan that takes these very arrays has checked all that `_checked` does.
        if type(feed) is dict and (wanted is None or type(wanted) is list):
            names, stages = self._routes.get((tuple(wanted or ()), *feed)) or ((), ())
            arrays: list[Any] = [feed[name] for name in names]
            for stage in stages:
                if (results := stage.plan.run(arrays)) is not None:
                    return results if stage.rest is None else self._finish(stage, arrays + results)
        stage, arrays = self._first(wanted, feed)
        results = _ran(stage.plan, arrays)
        return results if stage.rest is None else self._finish(stage, arrays + results)

    def explain(self, feed: Feed) -> str:
        return "\n".join(text for plan, arrays in self._plans(feed) if (text := plan.explain(arrays)))

    def profile(self, feed: Feed, threads: int = 0) -> list[Timing]:
        return [timing for plan, arrays in self._plans(feed) for timing in plan.profile(arrays, threads)]

    def _plans(self, feed: Feed) -> Iterator[tuple[Plan, Arrays]]:
        """All but the last are run, for the lengths that they give."""
        stage, arrays = self._first(None, feed)
        yield stage.plan, arrays
        while stage.rest is not None:
            arrays = arrays + _ran(stage.plan, arrays)
            stage = self._after(stage, arrays)
            yield stage.plan, arrays

    def _finish(self, stage: Stage, arrays: Arrays) -> Arrays:
        while True:
            stage = self._after(stage, arrays)
            results = _ran(stage.plan, arrays)
            if stage.rest is None:
                return results
            self.budget.check(sum(one.nbytes for one in (*arrays[len(self.input_names) :], *results)))
            arrays = arrays + results

    def _after(self, stage: Stage, arrays: Arrays) -> Stage:
        rest = stage.rest
        assert rest is not None
        return self._fitting(stage.following(arrays), arrays, lambda: rest)

    def _first(self, wanted: Sequence[str] | None, given: Feed) -> tuple[Stage, Arrays]:
        feed, outputs = self._checked(given), tuple(wanted or self.contents.outputs)
        if isinstance(wanted, str) or not set(outputs) <= set(self.contents.outputs):
            raise ValueError(f"output_names must be a list from {self.contents.outputs}, not {wanted!r}")
        key = outputs if wanted else (), *given
        _, stages = self._routes.get(key) or self._routes.put(key, (list(feed), Stages()))
        arrays = list(feed.values())
        return self._fitting(stages, arrays, partial(first_start, self.contents, feed, outputs)), arrays

    def _fitting(self, stages: Stages, arrays: Arrays, start: Callable[[], Start]) -> Stage:
        for stage in stages:
            if stage.plan.fits(arrays):
                return stage
        if self.budget.left() < self.budget.limit:
            # The constants of plans for other inputs must not be why this one is refused.
            stages.prepared = ()
        with np.errstate(all="ignore"), at_precision(self.precision), self.shelf.open():
            return stages.add(Stage(start(), arrays, self.contents.opset, self.budget, self.shelf))

    def _checked(self, given: Feed) -> dict[str, np.ndarray]:
        if not isinstance(given, Mapping):
            raise TypeError(f"the inputs must be a dict from names to arrays, not {type(given).__name__}")
        declared, feed = self.contents.inputs, {}
        problems = [f"there is no input {name!r}" for name in given if name not in declared]
        problems += [f"input {name!r} is missing" for name in self.input_names if name not in given]
        if problems:
            raise ValueError(f"{'; '.join(problems)}; the model's inputs are {list(self.input_names)}")
        for name, (dtype, shape) in ((name, one) for name, one in declared.items() if name in given):
            array = real_array("run", f"input {name!r}", given[name])
            if dtype is None or array.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
            if shape is not None and (
                len(shape) != array.ndim
                or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape))
            ):
                raise ValueError(f"input {name!r} must have shape {shape}, not {array.shape}")
            if not lies_in(array, dtype, order_of(array)):
                self.budget.check(array.nbytes)
                array = array.astype(dtype, order="C")
            feed[name] = array
        return feed


def _ran(plan: Plan, arrays: Arrays) -> Arrays:
    results = plan.run(arrays)
    if results is None:
        # It was made for these lengths, so only their arithmetic can have failed.
        raise MemoryError("the plan needs an array of more than 2**63 bytes")
    return results
