"""Keeps ``interpolate`` one operator, where AOTAutograd would make dozens of it."""

from collections.abc import Sequence
from typing import TypeVar

import torch
from torch import fx
from torch.nn import functional

from fastnorm.torch._captured import has_vmap

_Number = TypeVar("_Number", int, float)

_library = torch.library.Library("fastnorm", "FRAGMENT")
_library.define(
    "interpolate(Tensor x, SymInt[]? size, float[]? scales, str mode, bool? align_corners, "
    "bool? recompute_scale_factor, bool antialias) -> Tensor"
)
_library.impl("interpolate", functional.interpolate, "CompositeExplicitAutograd")
torch.library.register_fake("fastnorm::interpolate", functional.interpolate, lib=_library)


def _per_axis(value: _Number | Sequence[_Number] | None, rank: int) -> Sequence[_Number] | None:
    return value if value is None or isinstance(value, Sequence) else [value] * rank


def _interpolate(
    input: torch.Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> torch.Tensor:
    sizes, scales = _per_axis(size, input.ndim - 2), _per_axis(scale_factor, input.ndim - 2)
    options = mode, align_corners, recompute_scale_factor, antialias
    if mode == "area" or any(isinstance(value, torch.Tensor) for value in sizes or scales or ()):
        return functional.interpolate(input, sizes, scales, *options)
    return torch.ops.fastnorm.interpolate(input, sizes, scales and list(map(float, scales)), *options)


def keep_interpolate_whole(graph: fx.Graph) -> None:
    """The operator has no rule for gradients, nor for ``vmap``."""
    if has_vmap(graph):
        return
    for node in graph.find_nodes(op="call_function", target=functional.interpolate):
        node.target = _interpolate
