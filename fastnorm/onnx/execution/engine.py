"""Runs a model's contents: checks a feed, and finds or prepares the plans that take it."""

import gc
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import choice, integer, is_float, real_array
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.plan.native import Arrays, Timing
from fastnorm.graph.weights.shelf import Shelf
from fastnorm.onnx.execution.deciding import with_deciding_steps
from fastnorm.onnx.execution.stages import Stage, Stages, Start, first_start
from fastnorm.onnx.reader.contents import Contents, OverridesOf, Source, read
from fastnorm.runtime.budget import Budget, Room
from fastnorm.runtime.collector import collecting_rarely
from fastnorm.runtime.precision import PRECISIONS, at_precision

Feed = Mapping[str, ArrayLike]
Results = list[np.ndarray]
# What a call does with each stage. It gives None if the stage is not for such arrays.
Action = Callable[[Stage, Arrays, Budget], Results | None]
_NO_ROUTE: tuple[list[str], Stages] = [], Stages()


def _inner_arrays(contents: Contents) -> Iterator[np.ndarray]:
    """Those in attributes and in branches."""
    for one in (one for step in contents.steps for one in step.attributes.values()):
        if isinstance(one, Contents):
            yield from (*one.weights.values(), *_inner_arrays(one))
        elif isinstance(one, np.ndarray):
            yield one


def _by_id(arrays: Iterable[np.ndarray]) -> dict[int, np.ndarray]:
    """All calls of a local function share its constants."""
    return {id(one): one for one in arrays}


def _as_array(name: str, given: ArrayLike, dtype: np.dtype | None) -> np.ndarray:
    """Python's numbers have no dtype, so they take the input's, unless an integer could not hold them."""
    array = real_array("run", f"input {name!r}", given)
    if dtype is None or type(given) not in (list, tuple, float, int, bool):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if not (is_float(dtype) or np.array_equal(cast, array)):
        raise TypeError(f"input {name!r} must have dtype {dtype}, which cannot hold the numbers given")
    return cast


def _fits(array: np.ndarray, shape: tuple[int | str, ...]) -> bool:
    if not shape:  # applications pass a scalar as a vector of one, which ONNX Runtime lets through
        return array.size == 1
    return len(shape) == array.ndim and all(isinstance(a, str) or a == b for a, b in zip(shape, array.shape))


def _run(stage: Stage, arrays: Arrays, room: Budget) -> Results | None:
    return stage.plan.run(arrays, room)


class Engine:
    def __init__(self, contents: Contents, memory_limit: int, precision: str) -> None:
        arrays = _by_id([*contents.weights.values(), *_inner_arrays(contents)]).values()
        self.precision, self.shelf = precision, Shelf(weight_bytes := sum(one.nbytes for one in arrays))
        self.contents, self.budget = contents, Budget(memory_limit, weight_bytes)
        self._marked = with_deciding_steps(contents) if precision == "fast" else contents
        self.input_names = tuple(name for name in contents.inputs if name not in contents.weights)
        # By the outputs and the inputs of a call: the inputs in the file's order, and the first stages.
        self._routes: PlanCache[tuple[list[str], Stages]] = PlanCache()

    @classmethod
    def load(
        cls, source: Source, memory_limit: int, precision: str, overrides_of: OverridesOf | None = None
    ) -> Self:
        choice("load", "precision", precision, PRECISIONS)
        memory_limit = integer("load", "memory_limit", memory_limit, 0, sys.maxsize)
        with collecting_rarely():
            engine = cls(read(source, overrides_of), memory_limit, precision)
        # A pickle takes the inner ones as they are.
        inner = _by_id(_inner_arrays(engine.contents))
        engine.shelf.adopt(one for one in engine.contents.weights.values() if id(one) not in inner)
        return engine

    def whole_contents(self) -> Contents:
        """With copies of the weights that the shelf may drop."""
        weights, copies = self.contents.weights, {}
        with self.shelf.open():
            for key, one in _by_id(weights.values()).items():
                self.shelf.fetch(one)
                copies[key] = one.copy() if self.shelf.may_drop(one) else one
        return self.contents._replace(weights={name: copies[id(one)] for name, one in weights.items()})

    def run(self, wanted: Sequence[str] | None, feed: Feed) -> Results:
        # A plan that takes these very arrays has checked all that `_checked` does.
        if type(feed) is dict and (wanted is None or type(wanted) is list):
            names, stages = self._routes.get((tuple(wanted or ()), *feed)) or _NO_ROUTE
            arrays: list[Any] = list(map(feed.__getitem__, names))
            stage: Stage | None
            try:
                for stage in stages.prepared:
                    if (results := stage.plan.run(arrays, self.budget)) is not None:
                        return (
                            results if stage.rest is None else self._finish(stage, arrays, results, 0, _run)
                        )
            except MemoryError:
                pass  # `_call` may make room
            stages, stage = _NO_ROUTE[1], None  # or they could not be freed
        return self._call(wanted, feed, _run)

    def explain(self, feed: Feed) -> str:
        texts = self._reports(feed, lambda stage, arrays, room: stage.plan.explain(arrays, room))
        return "\n".join(filter(None, texts))

    def profile(self, feed: Feed, threads: int = 0) -> list[Timing]:
        lists = self._reports(feed, lambda stage, arrays, room: stage.plan.profile(arrays, threads, room))
        return [timing for one in lists for timing in one]

    def _reports(self, feed: Feed, report: Callable[[Stage, Arrays, Budget], Any]) -> list[Any]:
        """One for each stage. All but the last are run, for the lengths that they give."""
        reports: list[Any] = []

        def action(stage: Stage, arrays: Arrays, room: Budget) -> Results | None:
            if not stage.plan.fits(arrays):
                return None
            if len(arrays) == len(feed):  # the call has begun, perhaps anew
                reports.clear()
            reports.append(report(stage, arrays, room))
            return [] if stage.rest is None else _run(stage, arrays, room)

        self._call(None, feed, action)
        return reports

    def _call(self, wanted: Sequence[str] | None, feed: Feed, action: Action) -> Results:
        is_crowded = self.budget.left() < self.budget.limit
        try:
            return self._attempt(wanted, feed, action)
        except MemoryError:
            if not is_crowded:
                raise
        # The constants of plans for other inputs must not be why this call is refused.
        self._routes = PlanCache()
        gc.collect()  # a graph that was left unfinished has cycles
        return self._attempt(wanted, feed, action)

    def _attempt(self, wanted: Sequence[str] | None, given: Feed, action: Action) -> Results:
        (feed, taken), outputs = self._checked(given), tuple(wanted or self.contents.outputs)
        if isinstance(wanted, str) or not set(outputs) <= set(self.contents.outputs):
            raise ValueError(f"output_names must be a list from {self.contents.outputs}, not {wanted!r}")
        key = outputs if wanted else (), *given
        _, stages = self._routes.get(key) or self._routes.put(key, (list(feed), Stages()))
        arrays = list(feed.values())
        start = partial(first_start, self._marked, feed, outputs)
        stage, results = self._take(stages, start, arrays, taken, action)
        return self._finish(stage, arrays, results, taken, action)

    def _finish(self, stage: Stage, arrays: Results, results: Results, taken: int, action: Action) -> Results:
        """The stages after one that gave `results`. The call holds `taken` bytes besides those."""
        while stage.rest is not None:
            arrays = arrays + results
            for one in results:
                taken += one.nbytes
            if stage.loop:
                results = stage.loop.results(arrays, partial(self._run_body, taken))
                arrays, taken = arrays + results, taken + sum(one.nbytes for one in results)
            stage, results = self._take(stage.following(arrays), stage.rest, arrays, taken, action)
        return results

    def _run_body(
        self, taken: int, stages: Stages, start: Callable[[], Start], arrays: Results, held: int
    ) -> Results:
        stage, results = self._take(stages, start, arrays, taken + held, _run)
        return self._finish(stage, arrays, results, taken + held, _run)

    def _take(
        self, stages: Stages, start: Start | Callable[[], Start], arrays: Arrays, taken: int, action: Action
    ) -> tuple[Stage, Results]:
        room = Room(self.budget, taken)
        for stage in stages.prepared:
            if (results := action(stage, arrays, room)) is not None:
                return stage, results
        with np.errstate(all="ignore"), at_precision(self.precision), self.shelf.open(), collecting_rarely():
            start = start() if callable(start) else start
            stage = Stage(start, arrays, self.contents.opset, self.budget, self.shelf)
        if (results := action(stages.add(stage), arrays, room)) is None:
            # It was made for these lengths, so only their arithmetic can have failed.
            raise MemoryError("the plan needs an array of more than 2**63 bytes")
        return stage, results

    def _checked(self, given: Feed) -> tuple[dict[str, np.ndarray], int]:
        """The inputs as plans take them, and the bytes of those that are copies."""
        if not isinstance(given, Mapping):
            raise TypeError(f"the inputs must be a dict from names to arrays, not {type(given).__name__}")
        declared, feed, copied = self.contents.inputs, {}, 0
        problems = [f"there is no input {name!r}" for name in given if name not in declared]
        problems += [f"input {name!r} is missing" for name in self.input_names if name not in given]
        if problems:
            raise ValueError(f"{'; '.join(problems)}; the model's inputs are {list(self.input_names)}")
        for name, (dtype, shape) in ((name, one) for name, one in declared.items() if name in given):
            array = _as_array(name, given[name], dtype)
            if dtype is None or array.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
            if shape is not None and not _fits(array, shape):
                raise ValueError(f"input {name!r} must have shape {shape}, not {array.shape}")
            if not lies_in(array, dtype, order_of(array)):
                copied += array.nbytes
                self.budget.check(copied)
                array = array.astype(dtype, order="C")
            feed[name] = array
        return feed, copied
