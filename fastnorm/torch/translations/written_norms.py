"""Tells whether a variance in a graph of ATen's operators is part of a norm that is written out."""

from collections.abc import Iterable

from torch import fx

from fastnorm.torch._captured import is_view, name_of


def _keeps_values(node: fx.Node) -> bool:
    return is_view(node) or name_of(node) in ("_to_copy", "clone", "getitem")


def _users(nodes: Iterable[fx.Node], *names: str) -> set[fx.Node]:
    return {user for node in nodes for user in node.users if name_of(user) in names}


def _onward(nodes: Iterable[fx.Node], *names: str) -> set[fx.Node]:
    """Return the nodes, and all that views, copies and the named operators make of them."""
    found, pending = set(), list(nodes)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += [user for user in node.users if _keeps_values(user) or name_of(user) in names]
    return found


def _centred(x: fx.Node) -> set[fx.Node]:
    """Return the nodes that subtract from `x` its mean. Each use of `x` may view or cast it anew."""
    while _keeps_values(x):
        x = x.all_input_nodes[0]
    forms = _onward([x])
    means = _onward(_users(forms, "mean", "sum", "var_mean"), "mul", "div")
    return {node for node in _users(forms, "sub") if node.args[0] in forms and node.args[1] in means}


def is_in_norm(variance: fx.Node) -> bool:
    """Whether an epsilon is added to the variance, and the root of that sum scales the centred input."""
    x = variance.all_input_nodes[0]
    centred = _centred(x)
    if name_of(x) == "sub":  # the input may be centred already
        centred |= _centred(x.all_input_nodes[0])
    spreads = _onward(_users(_onward([variance]), "add"), "reciprocal", "mul")
    roots = _users(spreads, "sqrt", "rsqrt")
    roots |= {node for node in _users(spreads, "pow") if node.args[1] in (0.5, -0.5)}
    # A weight may be multiplied into either side before the two meet.
    return not _onward(roots, "reciprocal", "mul", "div").isdisjoint(
        _users(_onward(centred, "mul"), "mul", "div")
    )
