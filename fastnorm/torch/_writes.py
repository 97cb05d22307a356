"""Finds the writes in place that AOTAutograd gets wrong when it turns them into new values."""

import operator

import torch
from torch import fx

from fastnorm.torch._captured import examples_of, name_of
from fastnorm.torch._compat import base_of, tree_leaves, was_written

# These name places in a storage, and a new value lies in another.
_BY_PLACE = {
    "as_strided",
    "as_strided_",
    "as_strided_copy",
    "as_strided_scatter",
    "resize_",
    "resize_as_",
    "set_",
}
# Their results keep the source's place in its storage, which a plan's results do not.
_SCATTERS = {"slice_scatter", "select_scatter", "diagonal_scatter"}
# A write through one of these views is summed back, as a gradient would be.
_REPEATING = {"unfold", "expand", "expand_as", "broadcast_to"}
_ASSIGNMENTS = {name for name in dir(operator) if name[0] == "i" and hasattr(operator, name[1:])} | {
    "iand",
    "ior",
    "setitem",
}


def _written(node: fx.Node) -> fx.node.Argument:
    """Return the argument that the node writes into, if any."""
    name = name_of(node)
    is_in_place = name in _ASSIGNMENTS or name.endswith("_") or node.kwargs.get("inplace")
    return node.args[0] if is_in_place and node.args else node.kwargs.get("out")


def _gives_view(node: fx.Node) -> bool:
    return base_of(examples_of([node])[0]) is not None


def misread_write(module: fx.GraphModule) -> str | None:
    """Return the reason why PyTorch must run all of this graph, if a write gives one."""
    scatters = not _SCATTERS.isdisjoint(map(name_of, module.graph.nodes))
    repeating: set[fx.Node] = set()
    for node in module.graph.nodes:
        sources = node.all_input_nodes[:1]
        if name_of(node) in _BY_PLACE and (
            scatters or any(map(was_written, filter(torch.is_tensor, examples_of(sources))))
        ):
            return f"it uses {name_of(node)} on a tensor that it writes into"
        if any(isinstance(leaf, fx.Node) and leaf in repeating for leaf in tree_leaves(_written(node))):
            return "it writes through an expanded or unfolded view"
        if _gives_view(node) and (name_of(node) in _REPEATING or not repeating.isdisjoint(sources)):
            repeating.add(node)
    return None
