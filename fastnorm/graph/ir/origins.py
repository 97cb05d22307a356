"""Remembers which nodes of the user's model each rewrite has merged, so that a profile can name them."""

from collections import defaultdict

from fastnorm.graph.ir.nodes import Node

# A node's place in the program, which those that replace it inherit, and its origin.
Origin = tuple[int, str | None]


def origin_of(node: Node) -> Origin:
    return node.position[0], node.origin


class Merges:
    def __init__(self) -> None:
        self._merged: defaultdict[Origin, list[Origin]] = defaultdict(list)

    def note(self, dropped: Node, rewritten: Node) -> None:
        self._merged[origin_of(rewritten)].append(origin_of(dropped))

    def names(self, origin: Origin) -> list[str]:
        """Return the origins of a node and of all that went into it, in the program's order."""
        found, waiting = {origin}, [origin]
        while waiting:
            waiting += (new := {*self._merged.get(waiting.pop(), ())} - found)
            found |= new
        return [*dict.fromkeys(name for _, name in sorted(found, key=lambda pair: pair[0]) if name)]
