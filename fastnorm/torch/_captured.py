"""What can be read off a graph that Dynamo captured."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fastnorm.torch._tensors import hint


def examples_of(nodes: Iterable[Any]) -> list[Any]:
    return [one.meta.get("example_value") if isinstance(one, fx.Node) else one for one in nodes]


def name_of(node: fx.Node) -> str:
    """That of the function, method or operator that it calls, without an overload's."""
    name = getattr(node.target, "__name__", node.target) if node.op.startswith("call") else ""
    return str(name).partition(".")[0]


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return module.graph.find_nodes(op="placeholder")


def is_weight(node: fx.Node) -> bool:
    """Dynamo marks a module's parameters and buffers, but not a parameter that is a function's argument."""
    is_marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(is_marked) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def results_of(module: fx.GraphModule) -> list[Any]:
    return examples_of(module.graph.output_node().args[0])


def _shared_results(module: fx.GraphModule) -> list[int]:
    """The places of those that share memory with another, or with an input."""
    results = results_of(module)
    storages = [
        one.untyped_storage() if torch.is_tensor(one) and one.layout == torch.strided else None
        for one in (*results, *examples_of(inputs_of(module)))
    ]
    return [
        at for at, one in enumerate(storages[: len(results)]) if one is not None and storages.count(one) > 1
    ]


def _is_one_image_by_pixel(example: Any) -> bool:
    is_image = torch.is_tensor(example) and example.ndim == 4 and example.layout == torch.strided
    return is_image and hint(example.shape[0]) == 1 == hint(example.stride(1)) != hint(example.shape[1])


def in_eager_layout(
    run: Callable[..., Any], module: fx.GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Tracing takes one image that is reshaped from tokens for channels-last, and eager PyTorch may not.

    So `module`, which must have no effects, is run once to see: callers may `view` a decoder's image.
    """
    doubted = {at for at, one in enumerate(results_of(module)) if _is_one_image_by_pixel(one)}
    reshapes = (node for node in module.graph.nodes if node.target in ("reshape", "view", torch.reshape))
    if not (doubted and any(map(_is_one_image_by_pixel, examples_of(reshapes)))):
        return run
    with torch.no_grad():
        eager = module.forward(*map(hint, inputs))
    planar = {at for at in doubted.difference(_shared_results(module)) if eager[at].is_contiguous()}
    return lambda *arguments: [
        one.contiguous() if at in planar else one for at, one in enumerate(run(*arguments))
    ]
