"""Takes a graph's nodes through their translations, until one needs elements that only a run can give."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from fastnorm.graph.ir import Graph, Value, blamed
from fastnorm.graph.trace import Trace, Tracer, ValuesNeeded
from fastnorm.graph.translating import require
from fastnorm.onnx.execution.misfits import in_plain_words
from fastnorm.onnx.execution.positions import NodeList, Position
from fastnorm.onnx.ir import UNDECLARED, OnnxGraph, OnnxNode
from fastnorm.onnx.translations.table import Context, Deferred, Function, Inline, Then, translation_at

# A tensor, or a sequence of tensors.
OnnxValue: TypeAlias = Tracer | list[Tracer]
# Even if it takes no memory, a larger value may keep a run busy for hours.
_MOST_ELEMENTS = 1 << 38
_RESIZES = "Resize", "Upsample"


class StageTrace(Trace):
    """A stage's trace remembers its answers, so a later node that asks for the same elements ends no stage.

    Exporters write a NonZero for each use of a mask.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self._answered: dict[Value, tuple[np.ndarray, Value]] = {}
        self.answer_inputs: list[Value] = []  # the graph's input for each of `answers`
        self.used_answers: list[Value] = []  # the inputs that have answered the node at hand, in order

    def elements(self, value: Value, use: str) -> np.ndarray:
        if value.elements is None and self.answers:
            self._answered[value] = self.answers.pop(0), self.answer_inputs.pop(0)
        if value not in self._answered:
            return super().elements(value, use)
        elements, source = self._answered[value]
        self.used_answers.append(source)
        return elements

    def end_node(self) -> None:
        self.answers.clear()
        self.used_answers.clear()


class _Continuation(NodeList):
    """The second half of a node whose translation returned a Then. `function` translates it."""

    function: Function


def continuation_at(position: Position) -> Function | None:
    return position.within.function if isinstance(position.within, _Continuation) else None


class Translator:
    """`values` has those that it was given and those that it has made. `resume` finds earlier stages'."""

    def __init__(
        self,
        trace: Trace,
        opset: int,
        position: Position,
        weights: Mapping[str, np.ndarray],
        values: dict[str, OnnxValue],
        resume: Callable[[str], OnnxValue | None] = lambda _: None,
    ) -> None:
        self._trace, self._opset, self._weights, self._resume = trace, opset, weights, resume
        self.position, self.values = position, values
        self.deferred: tuple[OnnxNode, Deferred] | None = None
        self._fetched: dict[str, OnnxValue] = {}
        # Each layer of a model repeats the same arithmetic on shapes, which is translated once.
        self._known_results: dict[Hashable, tuple[OnnxNode, list[OnnxValue]]] = {}

    def value(self, name: str) -> OnnxValue:
        if name in (branch_weights := self.position.within.weights):
            return self._trace.constant(branch_weights[name])
        if name in self.values:
            return self.values[name]
        if name not in self._fetched:
            resumed = self._resume(name)
            self._fetched[name] = self._trace.constant(self._weights[name]) if resumed is None else resumed
        return self._fetched[name]

    def tensor(self, name: str) -> Tracer:
        if isinstance(value := self.value(name), list):
            raise ValueError(f"a sequence, {name!r}, is not supported as an output")
        return value

    def translate(self) -> None:
        """Stop after a deferred node. After ValuesNeeded, `position` is before the node that raised it."""
        graph = self._trace.graph
        while (node := self.position.node) and not self.deferred:
            inputs = [self.value(name) if name else None for name in node.inputs]
            key = None if continuation_at(self.position) else _key_if_known(node, inputs)
            if known := self._known_results.get(key):
                self.values.update(zip(node.outputs, known[1]))
                self.position = self.position.advanced()
                continue
            graph.origin = origin = node.origin
            graph.deciding = node.decides
            try:
                results = self._translate_node(node, inputs)
                if key and results and all(map(_is_known, results)):
                    self._known_results[key] = node, results
            except ValuesNeeded as need:
                if not self._defers_resize(node, need.value):
                    raise
            except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
                raise blamed(origin, in_plain_words(error, inputs, node.attributes)) from error
            if isinstance(self._trace, StageTrace):
                self._trace.end_node()

    def _defers_resize(self, node: OnnxNode, needed: Value) -> bool:
        """Floats that a node asks for are constants of a plan. If the node is a model of its own, those after
        it need no new plan for each of their values."""
        is_last = self.position.advanced().node is None
        if node.operator not in _RESIZES or needed.dtype.kind == "i" or is_last or self._trace.depth:
            return False
        inputs = dict.fromkeys(filter(None, node.inputs), UNDECLARED)
        alone = OnnxGraph(self._opset, inputs, node.outputs, {}, [node])
        self._defer(node, Deferred(alone, [], lambda run_body: run_body([], 0)))
        return True

    def _defer(self, node: OnnxNode, deferred: Deferred) -> None:
        # The weights of a branch go out of sight with its last node.
        self._fetched |= {name: self.value(name) for name in deferred.body.inputs}
        self.deferred, self.position = (node, deferred), self.position.advanced()

    def _translate_node(self, node: OnnxNode, inputs: Sequence[OnnxValue | None]) -> list[OnnxValue]:
        """Return the node's results, or none if they are still to come."""
        trace, opset = self._trace, node.opset or self._opset
        translation = translation_at(node.operator, opset)
        context = Context(opset, len(node.outputs), trace, self._translate_subgraph)
        made = (continuation_at(self.position) or translation.function)(context, *inputs, **node.attributes)
        if type(made) in (Then, Deferred, Inline):
            self._put_off(node, made)
            return []
        given = made if isinstance(made, tuple) else (made,)
        _check_count(node, len(given))
        results: list[OnnxValue] = []
        for name, result in zip(node.outputs, given):
            if not isinstance(result, list):
                result = result if isinstance(result, Tracer) else trace.made(result)
                if translation.keeps_type and not results and result.dtype != (dtype := _dtype_of(inputs[0])):
                    result = result.astype(dtype, copy=False)
                self._check_size(context, result.value)
            self.values[name] = result
            results.append(result)
        self.position = self.position.advanced()
        return results

    def _put_off(self, node: OnnxNode, made: Then | Deferred | Inline) -> None:
        if isinstance(made, Then):
            self._continue(node, made)
        elif isinstance(made, Inline):
            _check_count(node, len(made.graph.outputs))
            self._inline(node, made.graph)
        else:
            require(not self._trace.depth, "a loop that ends a stage cannot be in a body")
            require(
                all(isinstance(value, Tracer) for value in made.inputs), "each of its inputs must be a tensor"
            )
            self._defer(node, made)

    def _check_size(self, context: Context, value: Value) -> None:
        """Few values are refused here. One may be a view or be fused away, and a run counts what is left."""
        graph, like = self._trace.graph, value.like
        if value.data is not None:
            if 0 in value.data.strides:  # folding may write out its repeats
                context.reserve(like.nbytes)
        elif graph.scope.value(like.size) > _MOST_ELEMENTS:
            context.reserve(like.nbytes)
        elif self._trace.depth and graph.budget and like.nbytes > graph.budget.limit:
            # A step has room for both branches, so this If ends a stage. The comparison is a guard.
            raise graph.budget.refusal(graph.scope.value(like.nbytes))

    def _continue(self, node: OnnxNode, then: Then) -> None:
        names = [f"{node.outputs}[{number}]" for number in range(len(then.values))]
        self.values.update(zip(names, then.values))
        rest = node._replace(inputs=names, attributes={})
        continuation = _Continuation([rest], after=self.position.advanced(), key=(self.position.key, None))
        continuation.function, self.position = then.function, Position(continuation)

    def _inline(self, node: OnnxNode, branch: OnnxGraph) -> None:
        renames = [
            OnnxNode("Identity", node.name, [inner], [outer], {})
            for inner, outer in zip(branch.outputs, node.outputs)
        ]
        self.position = self.position.inlining([*branch.nodes, *renames], branch.weights, id(branch))

    def _translate_subgraph(self, subgraph: OnnxGraph, trace: Trace, *parameters: Tracer) -> list[Tracer]:
        def captured(outer: OnnxValue) -> OnnxValue:
            if isinstance(outer, list):
                return type(outer)(Tracer(trace, trace.value_of(tensor)) for tensor in outer)
            return Tracer(trace, trace.value_of(outer))

        values = {name: captured(self.value(name)) for name in subgraph.inputs}
        values |= {name: value for (name, _), value in zip(subgraph.parameters, parameters, strict=True)}
        inner = Translator(trace, self._opset, Position(NodeList(subgraph.nodes)), subgraph.weights, values)
        inner.translate()
        return list(map(inner.tensor, subgraph.outputs))


def _is_known(value: OnnxValue) -> bool:
    return type(value) is Tracer and value.value.elements is not None


def _key_if_known(node: OnnxNode, inputs: Sequence[OnnxValue | None]) -> Hashable:
    """Return what decides the node's results, if the elements of all its inputs are known.

    The reader makes equal attributes one object. Their ids hold for as long as the node is kept.
    """
    key: list[Hashable] = [node.operator, node.opset, len(node.outputs)]
    for given in inputs:
        if given is None:
            key.append(None)
        elif type(given) is Tracer and (value := given.value).elements is not None:
            key.append(value)
        else:
            return None
    return *key, *node.attributes, *map(id, node.attributes.values())


def _check_count(node: OnnxNode, count: int) -> None:
    if count < len(node.outputs):
        raise ValueError(f"it makes {count} outputs, not {len(node.outputs)}")


def _dtype_of(value: OnnxValue | None) -> np.dtype:
    if not isinstance(value, Tracer):
        raise TypeError("a tensor was expected")
    return value.dtype
