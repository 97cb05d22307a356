"""What can be read off a graph that Dynamo captured, or off its lowering to ATen."""

from collections.abc import Iterable, Sequence

import torch
from torch import fx

from fastnorm.torch._compat import VMAP_START, GraphFunction, hint, is_static_input
from fastnorm.torch._tensors import Example


def examples_of(nodes: Iterable[fx.node.Argument]) -> list[Example]:
    return [node.meta.get("example_value") if isinstance(node, fx.Node) else node for node in nodes]


def name_of(node: fx.Node) -> str:
    """Return the name of the function, method or operator that the node calls, without an overload's."""
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    return str(name).partition(".")[0]


def is_view(node: fx.Node) -> bool:
    """Whether the node calls an ATen operator whose result shares its input's memory."""
    return getattr(node.target, "is_view", False)


def has_vmap(graph: fx.Graph) -> bool:
    return VMAP_START in map(name_of, graph.nodes)


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def is_weight(node: fx.Node) -> bool:
    """Dynamo marks a module's parameters and buffers, but not a parameter that is a function's argument."""
    return is_static_input(node) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def results_of(module: fx.GraphModule) -> list[Example]:
    return examples_of(module.graph.output_node().args[0])


def _storage_of(example: Example) -> torch.UntypedStorage | None:
    if isinstance(example, torch.Tensor) and example.layout == torch.strided:
        return example.untyped_storage()
    return None


def _shared_results(module: fx.GraphModule) -> list[int]:
    """Return the places of the results that share memory with another, or with an input."""
    results = list(map(_storage_of, results_of(module)))
    storages = [*results, *map(_storage_of, examples_of(inputs_of(module)))]
    return [at for at, storage in enumerate(results) if storage is not None and storages.count(storage) > 1]


def _is_one_image(example: Example) -> bool:
    if not (isinstance(example, torch.Tensor) and example.ndim == 4 and example.layout == torch.strided):
        return False
    return hint(example.shape[0]) == 1 != hint(example.shape[1])


def _is_one_channels_last_image(example: torch.Tensor) -> bool:
    return _is_one_image(example) and hint(example.stride(1)) == 1


def in_eager_layout(run: GraphFunction, module: fx.GraphModule, inputs: Sequence[Example]) -> GraphFunction:
    """Tracing takes one image that is reshaped from tokens for channels-last, and eager PyTorch may not.

    So `module`, which must have no effects, is run once to see: callers may `view` a decoder's image.
    """
    # After a group norm, Dynamo's example may be planar where the result is not.
    is_doubted = (
        _is_one_image if "group_norm" in map(name_of, module.graph.nodes) else _is_one_channels_last_image
    )
    doubted = {at for at, result in enumerate(results_of(module)) if is_doubted(result)}
    reshapes = (node for node in module.graph.nodes if node.target in ("reshape", "view", torch.reshape))
    if not (doubted and any(map(_is_one_channels_last_image, examples_of(reshapes)))):
        return run
    with torch.no_grad():
        eager = module.forward(*map(hint, inputs))
    planar = {at for at in doubted.difference(_shared_results(module)) if eager[at].is_contiguous()}
    return lambda *arguments: [
        result.contiguous() if at in planar else result for at, result in enumerate(run(*arguments))
    ]
