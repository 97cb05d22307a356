"""Keeps ``interpolate`` one operator, where AOTAutograd would make dozens of it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.nn import functional

from fastnorm.torch._captured import name_of

_library = torch.library.Library("fastnorm", "FRAGMENT")
_library.define(
    "interpolate(Tensor x, SymInt[]? size, float[]? scales, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias) -> Tensor"
)
_library.impl("interpolate", functional.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("fastnorm::interpolate", functional.interpolate, lib=_library)


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    size, scales = (
        one if one is None or isinstance(one, Sequence) else [one] * (input.ndim - 2)
        for one in (size, scale_factor)
    )
    options = mode, align_corners, recompute_scale_factor, antialias
    if mode == "area" or any(isinstance(one, torch.Tensor) for one in size or scales or ()):
        return functional.interpolate(input, size, scales, *options)
    return torch.ops.fastnorm.interpolate(input, size, scales and list(map(float, scales)), *options)


def keep_whole(graph: fx.Graph) -> None:
    """The operator has no rule for gradients, nor for ``vmap``."""
    if "_vmap_increment_nesting" in map(name_of, graph.nodes):
        return
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = _interpolate
