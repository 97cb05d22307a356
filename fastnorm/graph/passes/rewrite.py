"""Applies rules to a graph, in one pass from its inputs to its outputs."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, overload

from fastnorm.graph.ir import Node, Value
from fastnorm.graph.passes.patterns import Bindings, Pattern, Sketch, sketch_of
from fastnorm.graph.trace import Trace, Tracer, describe
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.options import Activated
from fastnorm.operators.shapes import RESHAPE

# A longer search would make compile time grow faster than the graph.
_LONGEST_SEARCH = 64


class Refusal(Exception):
    """The form is a rule's, but the meaning is not. `explain` gives the reason."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Refusal(reason)


class Match:
    """What a pattern found, and the means to build its replacement."""

    def __init__(self, trace: Trace, root: Value, bindings: Bindings) -> None:
        self.trace, self.root, self.named = trace, root, bindings.named
        self._inside = bindings.inside
        self.replacements: dict[Value, Tracer] = {}

    def __contains__(self, name: str) -> bool:
        return name in self.named

    def __getitem__(self, name: str) -> Value:
        return self.named[name]

    @overload
    def node(self, name: str) -> Node: ...
    @overload
    def node(self, name: str, kind: type[Options]) -> Node[Options]: ...
    def node(self, name: str, kind: type = object) -> Node:
        """The node that made a named value. Its options must be of the given `kind`."""
        node = self.named[name].node
        assert node is not None and isinstance(node.options, kind)
        return node

    def activated(self, name: str) -> Node[Activated]:
        """The same for a node that can apply an activation."""
        node = self.node(name)
        assert node.operator.takes_activation
        return node

    def traced(self, value: Value | None) -> Any:
        return value and Tracer(self.trace, value)

    def cast(self, name: str) -> Any:
        """A named value, in the dtype of the result."""
        return self.traced(self[name]).astype(self.root.dtype, copy=False)

    def has_room(self, *weights: Value, copies: int = 2) -> bool:
        """For new constants that are made from these."""
        budget = self.trace.graph.budget
        return not budget or budget.has_room(copies * sum(one.like.nbytes for one in weights))

    def apply(self, operator: Operator[Options], inputs: Sequence[Any], options: Options) -> Any:
        inputs = [self.traced(one) if isinstance(one, Value) else one for one in inputs]
        return self.traced(self.root)._apply(operator, inputs, options)

    def redo(self, node: Node, operator: Operator[Options], inputs: Sequence[Any], options: Options) -> Any:
        """Build a step whose first result is returned, and whose others stand in for those of `node`."""
        made = self.apply(operator, inputs, options)
        if not isinstance(made, tuple):
            return made
        self.replacements.update(zip(node.results[1:], made[1:]))
        return made[0]

    def _with_reshapes(self, value: Value) -> list[Value]:
        reshapes = [one for one in self._inside if (node := one.made_by(RESHAPE)) and node.source is value]
        return [value, *reshapes]

    def is_used_outside(self, value: Value) -> bool:
        nodes = {one.node for one in self._inside}
        return any(user not in nodes for one in self._with_reshapes(value) for user in one.users)

    def require_closed(self) -> None:
        supplied = {self.root, *(one for value in self.replacements for one in self._with_reshapes(value))}
        nodes = {one.node for one in self._inside}
        for value in self._inside:
            if value not in supplied and not nodes.issuperset(value.users):
                assert value.node is not None
                raise Refusal(f"the result of its {value.node.operator.name} is returned or used outside it")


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
    """`build` gives the replacement of the match, None if the rule does not apply, or raises Refusal.

    A rule with a `name` reports its refusals under it, and they keep later rules off the same node.
    An `exact` rule keeps every bit, at least in a graph that asks for it.
    One that `shares` also applies if other nodes use what it takes in, which then stays for them.
    """

    pattern: Pattern
    build: Callable[[Match], Any]
    name: str | None = None
    exact: bool = False
    shares: bool = False


def _fitted(new: Tracer, old: Value) -> Value:
    new = new.astype(old.dtype, copy=False)
    return (new if new.shape == old.shape else new.reshape(old.shape)).value


def _try(rule: Rule, match: Match) -> bool:
    graph, root = match.trace.graph, match.root
    first_new = len(graph.nodes)
    try:
        made = rule.build(match)
        # The sizes differ if one of the pattern's scalars or weights broadcasts the result to more.
        if made is None or made.size != root.like.size:
            return False
        if not rule.shares:
            match.require_closed()
        changes = {root: made, **match.replacements}
        fitted = {old: _fitted(new, old) for old, new in changes.items()}
        for old, new in fitted.items():
            graph.replace(old, new)
        graph.drop_unused([old.node for old in fitted])
        return True
    finally:
        if len(graph.nodes) > first_new:
            graph.drop_unused(graph.nodes[first_new:])


def _visit(trace: Trace, root: Value, rules: Sequence[Rule]) -> str | None:
    """Apply the first rule that fits. Returns the refusal, if there was one."""
    for rule in rules:
        reasons = []
        for bindings in rule.pattern.matches(root, Bindings({}, ())):
            try:
                if _try(rule, Match(trace, root, bindings)):
                    return None
            except Refusal as refusal:
                reasons.append(refusal)
        if reasons and rule.name:
            return f"{rule.name} of {describe(root)} not fused: {reasons[0]}"
    return None


@lru_cache(32)
def _index(rules: tuple[Rule, ...], exact: bool) -> Callable[[Node], list[Rule]]:
    """From a node to the rules that are worth a try."""

    @lru_cache(4096)
    def by_root(family: Operator, is_term: bool) -> list[Rule]:
        root = Sketch(family, is_term)
        return [one for one in rules if (one.exact or not exact) and one.pattern.may_match(root)]

    @lru_cache(4096)
    def fitting(sketch: tuple[Any, ...]) -> list[Rule]:
        return [one for one in by_root(*sketch[:2]) if one.pattern.may_match(Sketch(*sketch))]

    return lambda node: by_root(node.operator.family, bool(node.operator.term)) and fitting(sketch_of(node))


def rewrite(trace: Trace, rules: Sequence[Rule]) -> list[str]:
    """Returns why each near match was refused."""
    graph, refusals = trace.graph, {}
    rules_for = _index(tuple(rules), graph.exact)
    waiting = graph.ordered()[::-1]
    while waiting:
        node = waiting.pop()
        if node.alive and (fitting := rules_for(node)) and 0 not in node.results[0].shape:
            graph.rewriting, first_new = node, len(graph.nodes)
            if refusal := _visit(trace, node.results[0], fitting):
                refusals[node] = refusal
            waiting += reversed(graph.nodes[first_new:])
    graph.rewriting = None
    # A later rule may have taken in what was refused.
    return [refusal for node, refusal in refusals.items() if node.alive]
