"""Takes a graph's steps through their translations, until one needs elements that only a run can give."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fastnorm.graph.ir import Value, blamed
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.onnx.execution.misfits import in_plain_words
from fastnorm.onnx.reader.contents import Contents, Input, Step
from fastnorm.onnx.translations.table import Context, Deferred, Inline, Then, require, translation_at

# Even if it takes no memory, a larger value may keep a run busy for hours.
_MOST_ELEMENTS = 1 << 38
# The one attribute of a step that finishes another: its function.
_REST = "<rest>"
_SCALED = "Resize", "Upsample"


def for_each_tensor(function: Callable[[Any], Any], value: Any) -> Any:
    """A value is a tensor, or a list of them."""
    return type(value)(map(function, value)) if isinstance(value, list) else function(value)


class Translator:
    def __init__(
        self,
        trace: Trace,
        opset: int,
        steps: Sequence[Step],
        weights: Mapping[str, np.ndarray],
        values: dict[str, Any],
    ) -> None:
        self._trace, self._opset = trace, opset
        self.weights, self.values = dict(weights), values
        self._waiting = list(reversed(steps))
        self.deferred: tuple[Step, Deferred] | None = None

    @property
    def remaining(self) -> list[Step]:
        return self._waiting[::-1]

    def value(self, name: str) -> Tracer:
        if name not in self.values:
            self.values[name] = self._trace.constant(self.weights[name])
        return self.values[name]

    def tensor(self, name: str) -> Tracer:
        require(
            not isinstance(self.value(name), list), f"a sequence, {name!r}, is not supported as an output"
        )
        return self.value(name)

    def translate(self) -> None:
        """It stops after a deferred step. After ValuesNeeded, the step that raised it remains."""
        while self._waiting and not self.deferred:
            step = self._waiting[-1]
            origin = self._trace.graph.origin = f"{step.operator} node {step.name!r}"
            self._trace.graph.deciding = step.decides
            try:
                self._take(step)
            except ValuesNeeded as need:
                if not self._sets_apart(step, need.value):
                    raise
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                inputs = [self.values.get(name) for name in step.inputs]
                raise blamed(origin, in_plain_words(error, inputs, step.attributes)) from error
            self._trace.answers.clear()

    def _sets_apart(self, step: Step, needed: Value) -> bool:
        """Floats that a step asks for are constants of a plan. If it is a model of its own, the steps after
        it need no new plan for each of their values."""
        is_last = len(self._waiting) == 1
        if step.operator not in _SCALED or needed.dtype.kind == "i" or is_last or self._trace.depth:
            return False
        inputs = dict.fromkeys(filter(None, step.inputs), Input(None, None))
        alone = Contents(self._opset, inputs, step.outputs, {}, [step])
        self.deferred = self._waiting.pop(), Deferred(alone, [], lambda turn: turn([], 0))
        return True

    def _take(self, step: Step) -> None:
        trace, translation = self._trace, translation_at(step.operator, step.opset or self._opset)
        inputs: list[Any] = [self.value(name) if name else None for name in step.inputs]
        context = Context(step.opset or self._opset, len(step.outputs), trace, self._branch)
        attributes = dict(step.attributes)
        made = attributes.pop(_REST, translation.function)(context, *inputs, **attributes)
        if isinstance(made, Then):
            names = [f"{step.outputs}[{number}]" for number in range(len(made.values))]
            self.values.update(zip(names, made.values))
            self._waiting[-1] = step._replace(inputs=names, attributes={_REST: made.function})
            return
        if isinstance(made, Deferred):
            require(not trace.depth, "a loop that ends a stage cannot be in a body")
            require(
                all(isinstance(one, Tracer) for one in made.inputs), "each of its inputs must be a tensor"
            )
            self.deferred = self._waiting.pop(), made
            return
        results = (
            made.graph.outputs if isinstance(made, Inline) else made if isinstance(made, tuple) else [made]
        )
        if len(results) < len(step.outputs):
            raise ValueError(f"it makes {len(results)} outputs, not {len(step.outputs)}")
        self._waiting.pop()
        if isinstance(made, Inline):
            self._inline(step, made.graph)
            return
        for place, (name, result) in enumerate(zip(step.outputs, results)):
            if isinstance(result, list):
                self.values[name] = result
                continue
            result = result if isinstance(result, Tracer) else trace.made(result)
            if translation.keeps_type and not place and result.dtype != inputs[0].dtype:
                result = result.astype(inputs[0].dtype, copy=False)
            self._check_size(context, result.value)
            self.values[name] = result

    def _check_size(self, context: Context, value: Value) -> None:
        """Few are refused here. A value may be a view or be fused away, and a run counts what is left."""
        graph, like = self._trace.graph, value.like
        if value.data is not None:
            if 0 in value.data.strides:  # folding may write out its repeats
                context.reserve(like.nbytes)
        elif graph.scope.value(like.size) > _MOST_ELEMENTS:
            context.reserve(like.nbytes)
        elif self._trace.depth and graph.budget and like.nbytes > graph.budget.limit:
            # A step has room for both branches, so this If ends a stage. The comparison is a guard.
            raise graph.budget.refusal(graph.scope.value(like.nbytes))

    def _inline(self, step: Step, branch: Contents) -> None:
        for name in branch.weights:
            self.values.pop(name, None)
        self.weights |= branch.weights
        renames = [Step("Identity", step.name, [a], [b], {}) for a, b in zip(branch.outputs, step.outputs)]
        self._waiting += reversed([*branch.steps, *renames])

    def _branch(self, branch: Contents, trace: Trace, *parameters: Tracer) -> list[Tracer]:
        def captured(outer: Tracer) -> Tracer:
            return Tracer(trace, trace.value_of(outer))

        values = {name: for_each_tensor(captured, self.value(name)) for name in branch.inputs}
        values |= {name: one for (name, _), one in zip(branch.parameters, parameters, strict=True)}
        inner = Translator(trace, self._opset, branch.steps, branch.weights, values)
        inner.translate()
        return list(map(inner.tensor, branch.outputs))
