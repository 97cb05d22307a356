"""Operators that PyTorch writes in terms of others, which have a translation."""

from collections.abc import Callable
from functools import partial

import torch

from fastnorm.torch._compat import get_decompositions, tree_leaves

_ARITHMETIC = """
    addcdiv addcmul celu elu glu hardshrink heaviside isneginf isposinf lerp
    log_sigmoid_forward logaddexp logit logsumexp mish nan_to_num softplus
    softshrink threshold _weight_norm_interface xlogy
""".split()
_MOVES = "channel_shuffle", "pixel_shuffle", "pixel_unshuffle", "roll"
Decomposition = Callable[..., object]


def _on_floats(decomposition: Decomposition, *arguments: object, **keywords: object) -> object:
    """On other types a decomposition may answer where the operator raises, or promote differently."""
    dtypes = {leaf.dtype for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)}
    is_plain = len(dtypes) == 1 and dtypes.pop().is_floating_point
    return decomposition(*arguments, **keywords) if is_plain else NotImplemented


def decompositions() -> dict[object, Decomposition]:
    arithmetic, moves = (
        get_decompositions([getattr(torch.ops.aten, name) for name in names])
        for names in (_ARITHMETIC, _MOVES)
    )
    return {**moves, **{operator: partial(_on_floats, rule) for operator, rule in arithmetic.items()}}
