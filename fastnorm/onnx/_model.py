"""A loaded model, which makes a plan for each set of input shapes."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import integer, real_array
from fastnorm.arrays.memory import memory_order
from fastnorm.graph.cache import PlanCache
from fastnorm.graph.explain import in_bytes
from fastnorm.graph.ir import Value, blamed
from fastnorm.graph.plan import Plan
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.onnx._file import Contents, Source, Step, read
from fastnorm.onnx.translations.table import TRANSLATIONS, Context

Feed = dict[str, np.ndarray]
# An input whose elements decide a shape gets a plan for each of its values, if it is this small.
_LARGEST_FIXED = 1024
# Each takes some milliseconds to plan.
_MOST_UNROLLED = 1 << 15


class _Unrolled:
    """Counts the steps of all recurrences in a plan."""

    steps = 0

    def __call__(self, steps: int) -> None:
        self.steps += steps
        if self.steps > _MOST_UNROLLED:
            raise ValueError(f"more than {_MOST_UNROLLED} steps of recurrences in one run are not supported")


def _inputs_behind(value: Value) -> set[Value]:
    waiting, seen = [value], {value}
    while waiting:
        if node := waiting.pop().node:
            waiting += (new := set(node.operands) - seen)
            seen |= new
    return {one for one in seen if not one.node and one.data is None}


class Model:
    """What :func:`load` returns. It may be run from several threads at once.

    Attributes
    ----------
    input_names, output_names : tuple of str
        The inputs that must be given, and the outputs, in the file's order.
    """

    def __init__(self, contents: Contents, memory_limit: int) -> None:
        self._contents, self._memory_limit = contents, memory_limit
        self.input_names = tuple(name for name in contents.inputs if name not in contents.weights)
        self.output_names = tuple(contents.outputs)
        self._plans: PlanCache[Plan] = PlanCache()
        self._fixed: frozenset[str] = frozenset()

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, ArrayLike]
    ) -> list[np.ndarray]:
        """Return the named outputs, or all for None, as ONNX Runtime's ``run`` does."""
        plan, arrays = self._planned(input_feed, output_names)
        with np.errstate(all="ignore"):
            return [np.require(result, requirements=["C", "W"]) for result in plan.run(arrays)]

    def __call__(self, *inputs: ArrayLike) -> Any:
        """Run on the inputs in order. Returns the output, or a tuple if there are several."""
        if len(inputs) != len(self.input_names):
            raise TypeError(f"the model takes the inputs {list(self.input_names)}, not {len(inputs)} of them")
        results = self.run(None, dict(zip(self.input_names, inputs)))
        return results[0] if len(results) == 1 else tuple(results)

    def explain(self, input_feed: Mapping[str, ArrayLike]) -> str:
        """Describe the plan for these inputs, as a compiled function's ``explain`` does."""
        return self._planned(input_feed)[0].explain()

    def _checked(self, given: Mapping[str, ArrayLike]) -> Feed:
        if not isinstance(given, Mapping):
            raise TypeError(f"the inputs must be a dict from names to arrays, not {type(given).__name__}")
        declared, feed = self._contents.inputs, {}
        problems = [f"there is no input {name!r}" for name in given if name not in declared]
        problems += [f"input {name!r} is missing" for name in self.input_names if name not in given]
        if problems:
            raise ValueError(f"{'; '.join(problems)}; the model's inputs are {list(self.input_names)}")
        for name, (dtype, shape) in ((name, one) for name, one in declared.items() if name in given):
            array = real_array("run", f"input {name!r}", given[name])
            if array.dtype.newbyteorder("=") != dtype:
                raise TypeError(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
            if shape is not None and (
                len(shape) != array.ndim
                or any(isinstance(a, int) and a != b for a, b in zip(shape, array.shape))
            ):
                raise ValueError(f"input {name!r} must have shape {shape}, not {array.shape}")
            feed[name] = array.astype(dtype, copy=False)
        return feed

    def _planned(
        self, given: Mapping[str, ArrayLike], wanted: Sequence[str] | None = None
    ) -> tuple[Plan, list[np.ndarray]]:
        feed, outputs = self._checked(given), tuple(wanted or self.output_names)
        if isinstance(wanted, str) or not set(outputs) <= set(self.output_names):
            raise ValueError(f"output_names must be a list from {list(self.output_names)}, not {wanted!r}")
        while True:
            fixed = self._fixed
            free = {name: array for name, array in feed.items() if name not in fixed}
            orders = [memory_order(array.shape, array.strides) for array in free.values()]
            key = (
                outputs,
                *orders,
                *((name, one.shape, name in fixed and one.tobytes()) for name, one in feed.items()),
            )
            if plan := self._plans.get(key):
                return plan, list(free.values())
            trace = Trace()
            values = {
                name: trace.input(one) if name in free else trace.constant(one.copy())
                for name, one in feed.items()
            }
            try:
                with np.errstate(all="ignore"):
                    graph = self._contents._replace(outputs=list(outputs))
                    results = self._translate(trace, graph, values, _Unrolled())
                    trace.graph.finish([one.value for one in results])
                    plan = Plan(trace, orders, list(free))
            except ValuesNeeded as need:
                behind = _inputs_behind(need.value)
                self._fix({name: feed[name] for name in free if values[name].value in behind}, need)
            else:
                self._reserve(plan.peak_bytes)
                return self._plans.put(key, plan), list(free.values())

    def _fix(self, feed: Feed, need: ValuesNeeded) -> None:
        if not feed or max(array.size for array in feed.values()) > _LARGEST_FIXED:
            raise ValueError(
                f"{need.__notes__[0]}: a shape or branch that depends on the elements of a large array "
                "is not supported"
            )
        self._fixed |= set(feed)

    def _reserve(self, size: int) -> None:
        if size > self._memory_limit:
            raise MemoryError(
                f"the plan needs at least {in_bytes(size)} of memory, over the limit of "
                f"{in_bytes(self._memory_limit)}; raise memory_limit (--memory-limit) to allow it"
            )

    def _translate(
        self, trace: Trace, graph: Contents, inputs: dict[str, Tracer], unroll: _Unrolled
    ) -> tuple[Tracer, ...]:
        values = {name: trace.constant(array) for name, array in graph.weights.items()} | inputs
        for step in graph.steps:
            origin = trace.graph.origin = f"{step.operator} node {step.name!r}"
            try:
                results = self._results(trace, step, values, unroll)
            except ValuesNeeded as need:
                need.add_note(origin)
                raise
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise blamed(origin, error) from error
            values.update(zip(step.outputs, results))
        return tuple(values[name] for name in graph.outputs)

    def _results(
        self, trace: Trace, step: Step, values: dict[str, Tracer], unroll: _Unrolled
    ) -> list[Tracer]:
        def branch(graph: Contents) -> tuple[Tracer, ...]:
            return self._translate(trace, graph, {name: values[name] for name in graph.inputs}, unroll)

        inputs: list[Any] = [values[name] if name else None for name in step.inputs]
        translation = TRANSLATIONS[step.operator]
        opset = step.opset or self._contents.opset
        context = Context(opset, len(step.outputs), trace.constant, self._reserve, unroll, branch)
        made = translation.function(context, *inputs, **step.attributes)
        results = [
            one if isinstance(one, Tracer) else trace.constant(one)
            for one in (made if isinstance(made, tuple) else [made])
        ]
        if len(results) < len(step.outputs):
            raise ValueError(f"it makes {len(results)} outputs, not {len(step.outputs)}")
        if translation.keeps_type:
            results[0] = results[0].astype(inputs[0].dtype, copy=False)
        for result in results:
            if result.value.data is None or 0 in result.value.data.strides:
                self._reserve(result.value.like.nbytes)
        return results


def load(path_or_bytes: Source, *, memory_limit: int = 4 << 30) -> Model:
    """Load an ONNX model. Everything in it that is not supported is named in one ValueError.

    A plan that would need more than `memory_limit` bytes, besides the weights, raises MemoryError
    before it allocates them.
    """
    return Model(read(path_or_bytes), integer("load", "memory_limit", memory_limit, 0, sys.maxsize))
