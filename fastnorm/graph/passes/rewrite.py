"""Applies rules to a graph, in one pass from its inputs to its outputs."""

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar, overload

import numpy as np

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Bindings, Pattern, Sketch, sketch_of
from fastnorm.graph.trace import Trace, Tracer, describe
from fastnorm.operators.base import Operator, Options, Traced
from fastnorm.operators.options import Activated
from fastnorm.operators.shapes import RESHAPE

_Found = TypeVar("_Found")
# An input of a new node: a value of the graph, a traced value, a constant array or nothing.
Input = Value | Traced | None
# A longer search would make compile time grow faster than the graph.
_LONGEST_SEARCH = 64


class Declined(Exception):
    """A rule does not apply to a match. The message says why."""


class NearMiss(Declined):
    """The match has the form of a rule but not its meaning, which `explain` may report."""


def require(condition: object, reason: str) -> None:
    """Decline the match for this reason, unless the condition holds."""
    if not condition:
        raise Declined(reason)


def required(found: _Found | None, reason: str) -> _Found:
    """Return what was found, or decline the match if it is None."""
    if found is None:
        raise Declined(reason)
    return found


def require_or_report(condition: object, reason: str) -> None:
    """Decline the match as a near miss, unless the condition holds."""
    if not condition:
        raise NearMiss(reason)


def require_one_compute_type(*dtypes: np.dtype) -> None:
    require({*dtypes} in ({FLOAT32}, {FLOAT64}), "the dtypes are not all float32 or all float64")


class Match:
    """What a pattern found, and the means to build its replacement."""

    def __init__(self, trace: Trace, root: Value, bindings: Bindings, tried: set[Hashable]) -> None:
        self.trace, self.graph, self.root, self._tried = trace, trace.graph, root, tried
        self.named, self._inside = bindings
        # The values besides the root that the rule replaces.
        self.replacements: dict[Value, Traced] = {}
        # The matched values that may stay for other users, since they cost little.
        self.staying: list[Value] = []

    def __contains__(self, name: str) -> bool:
        return name in self.named

    def __getitem__(self, name: str) -> Value:
        return self.named[name]

    @overload
    def node(self, name: str) -> Node: ...
    @overload
    def node(self, name: str, kind: type[Options]) -> Node[Options]: ...
    def node(self, name: str, kind: type = object) -> Node:
        """Return the node that made a named value. Its options must be of the given `kind`."""
        node = self.named[name].node
        assert node is not None and isinstance(node.options, kind)
        return node

    def activated(self, name: str) -> Node[Activated]:
        """Return the node that made a named value. It must be able to apply an activation."""
        node = self.node(name)
        assert node.operator.takes_activation
        return node

    @overload
    def traced(self, value: Value) -> Traced: ...
    @overload
    def traced(self, value: None) -> None: ...
    def traced(self, value: Value | None) -> object:
        """Wrap a value, so that NumPy's syntax on it adds nodes to the graph."""
        return value and Tracer(self.trace, value)

    def value_of(self, traced: Traced) -> Value:
        return self.trace.value_of(traced)

    def cast(self, name: str) -> Traced:
        """Return a named value in the dtype of the result."""
        return self.traced(self[name]).astype(self.root.dtype, copy=False)

    def is_first_try(self, key: Hashable) -> bool:
        """Return whether this pass meets the key for the first time.

        A rule that scans all the users of a value asks this, so that it does not scan them for each user.
        """
        is_first = key not in self._tried
        self._tried.add(key)
        return is_first

    def require_room(self, *weights: Value, copies: int = 2) -> None:
        """Decline unless the memory limit leaves room for new constants that are made from these."""
        budget = self.graph.budget
        fits = not budget or budget.has_room(copies * sum(weight.like.nbytes for weight in weights))
        require(fits, "the memory limit leaves no room for new weights")

    def require_copy(self, purpose: str, weights: Sequence[np.ndarray], variant: Hashable = None) -> None:
        """Decline if these weights are shared, and have been copied for too many of their uses."""
        require(
            self.graph.weight_copies.admit(purpose, weights, variant), "the weights are shared too widely"
        )

    def apply(self, operator: Operator[Options], inputs: Sequence[Input], options: Options) -> Traced:
        """Add a node, and return its first result."""
        return self.apply_all(operator, inputs, options)[0]

    def apply_all(
        self, operator: Operator[Options], inputs: Sequence[Input], options: Options
    ) -> tuple[Traced, ...]:
        """Add a node, and return all its results."""
        trace = self.trace
        operands = [Tracer(trace, operand) if type(operand) is Value else operand for operand in inputs]
        made = Tracer(trace, self.root)._apply(operator, operands, options)
        return made if isinstance(made, tuple) else (made,)

    def redo(
        self, node: Node, operator: Operator[Options], inputs: Sequence[Input], options: Options
    ) -> Traced:
        """Add a node whose first result is returned, and whose further results replace those of `node`."""
        first, *further = self.apply_all(operator, inputs, options)
        self.replacements.update(zip(node.results[1:], further))
        return first

    def _with_reshapes(self, source: Value) -> list[Value]:
        views = [view for view in self._inside if (node := view.made_by(RESHAPE)) and node.source is source]
        return [source, *views]

    def is_used_outside(self, value: Value) -> bool:
        nodes = {inner.node for inner in self._inside}
        return any(user not in nodes for view in self._with_reshapes(value) for user in view.users)

    def require_closed(self) -> None:
        """Decline if a node outside the match reads a value that the replacement does not supply."""
        supplied = {self.root, *self.staying}.union(*map(self._with_reshapes, self.replacements))
        nodes = {inner.node for inner in self._inside}
        for value in self._inside:
            if value not in supplied and not all(map(nodes.__contains__, value.users)):
                assert value.node is not None
                raise NearMiss(f"the result of its {value.node.operator.name} is returned or used outside it")


def may_depend_on(value: Value | None, node: Node) -> bool:
    waiting = [value]
    for _ in range(_LONGEST_SEARCH):
        if not waiting:
            return False
        source = getattr(waiting.pop(), "node", None)
        if source is node:
            break
        waiting += source.operands if source else []
    return True


class Rule(NamedTuple):
    """A pattern, and a function that returns the replacement of a match or raises Declined.

    `when` is a quick test of the last node, which spares a rule that seldom applies the cost of matching.
    An `exact` rule keeps every bit, at least in a graph that asks for it.
    A rule that `shares` also applies if other nodes use what it matched, which then stays for them.
    `explain` lists a rule's near misses if it is `reported_as` something. They keep later rules off the node.
    """

    name: str
    pattern: Pattern
    build: Callable[[Match], Traced]
    when: Callable[[Node], bool] | None
    exact: bool
    shares: bool
    reported_as: str | None


def rule(
    pattern: Pattern,
    *,
    when: Callable[[Node], bool] | None = None,
    exact: bool = False,
    shares: bool = False,
    reported_as: str | None = None,
) -> Callable[[Callable[[Match], Traced]], Rule]:
    """Make a Rule of a function, whose docstring shows the graph on a "Before:" and an "After:" line."""
    return lambda build: Rule(build.__name__, pattern, build, when, exact, shares, reported_as)


def _fitted(new: Traced, old: Value) -> Traced:
    new = new if new.dtype == old.dtype else new.astype(old.dtype)
    return new if new.shape == old.shape else new.reshape(old.shape)


def _apply(rule: Rule, match: Match) -> None:
    graph, root = match.graph, match.root
    first_new = len(graph.nodes)
    try:
        made = rule.build(match)
        require(made.size == root.like.size, "a scalar or a weight broadcasts the result to a larger size")
        if not rule.shares:
            match.require_closed()
        changes = {root: made, **match.replacements}
        fitted = {old: match.value_of(_fitted(new, old)) for old, new in changes.items()}
        for old, new in fitted.items():
            graph.replace(old, new)
        graph.drop_unused([old.node for old in fitted])
    finally:
        if len(graph.nodes) > first_new:
            graph.drop_unused(graph.nodes[first_new:])


def _visit(trace: Trace, node: Node, rules: Sequence[Rule], tried: set[Hashable]) -> str | None:
    """Apply the first rule that fits. Return the report of a near miss, if there was one."""
    root = node.results[0]
    for rule in rules:
        if rule.when and not rule.when(node):
            continue
        reason = None
        for bindings in rule.pattern.matches(root, ({}, ())):
            try:
                _apply(rule, Match(trace, root, bindings, tried))
            except NearMiss as miss:
                reason = reason or str(miss)
            except Declined:
                continue
            else:
                return None
        if reason and rule.reported_as:
            return f"{rule.reported_as} of {describe(root)} not fused: {reason}"
    return None


class _Index:
    """Remembers which rules are worth a try on which nodes."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        @lru_cache(4096)
        def for_operator(operator: Operator) -> list[Rule]:
            family = operator.family
            return [
                rule
                for rule in rules
                if ((makers := rule.pattern.makers) is None or family in makers)
                and rule.pattern.may_match(operator, ())
            ]

        @lru_cache(4096)
        def for_sketch(sketch: Sketch) -> list[Rule]:
            operator, makers = sketch[0], sketch[1:]
            return [rule for rule in for_operator(operator) if rule.pattern.may_match(operator, makers)]

        self.for_operator, self.for_sketch = for_operator, for_sketch


@lru_cache(32)
def _index(rules: tuple[Rule, ...], exact: bool) -> _Index:
    return _Index([rule for rule in rules if rule.exact or not exact])


def rewrite(trace: Trace, rules: Sequence[Rule]) -> list[str]:
    """Run one pass, and return the reports of its near misses."""
    graph, reports = trace.graph, {}
    index = _index(tuple(rules), graph.exact)
    for_operator, for_sketch = index.for_operator, index.for_sketch
    waiting = graph.ordered()[::-1]
    tried: set[Hashable] = set()
    while waiting:
        node = waiting.pop()
        fitting = node.alive and for_operator(node.operator) and for_sketch(sketch_of(node))
        if fitting and 0 not in node.results[0].shape:
            graph.rewriting, first_new = node, len(graph.nodes)
            if report := _visit(trace, node, fitting, tried):
                reports[node] = report
            waiting += reversed(graph.nodes[first_new:])
    graph.rewriting = None
    # A later rule may have replaced the node.
    return [report for node, report in reports.items() if node.alive]
