"""Gives a group norm the strides of its input while it is traced, as eager PyTorch does on the CPU."""

import torch
from torch import fx
from torch.nn import functional

from fastnorm.torch._captured import has_vmap
from fastnorm.torch._compat import suggest_memory_format


def _group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> torch.Tensor:
    normalized = torch.group_norm(input, num_groups, weight, bias, eps, cudnn_enabled)
    return normalized.contiguous(memory_format=suggest_memory_format(input))


def keep_group_norms_layout(graph: fx.Graph) -> None:
    """PyTorch 2.14 traces every result as planar. Under ``vmap`` a tensor has no memory format."""
    if torch.__version__ < (2, 14) or has_vmap(graph):
        return
    for node in graph.nodes:
        if node.target in (functional.group_norm, torch.group_norm):
            node.target = _group_norm
