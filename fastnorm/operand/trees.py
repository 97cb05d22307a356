"""Arguments and results that are nested in tuples, lists and dicts."""

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], object], tree: object) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, tuple | list):
        rebuild = getattr(tree, "_make", tuple if isinstance(tree, tuple) else list)
        return rebuild([map_leaves(function, value) for value in tree])
    return function(tree)


def leaves_of(tree: object) -> list[Any]:
    leaves: list[object] = []
    map_leaves(leaves.append, tree)
    return leaves
