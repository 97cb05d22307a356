"""What the attention operators share. Values by head have the axes batch, head, token and feature."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm.onnx.translations.table import require, widened


def by_head(x: Any, heads: int) -> Any:
    if x.ndim == 4:
        return widened(x)
    require(x.ndim == 3 and heads > 0 == x.shape[2] % heads, f"shape {x.shape} does not hold {heads} heads")
    return widened(x).reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def by_token(x: Any) -> Any:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def _product(left: Any, right: Any) -> Any:
    """The heads on the left that share one on the right are rows of one product."""
    (batch, heads, rows, depth), groups = left.shape, right.shape[1]
    require(groups and not heads % groups, f"{heads} heads of queries cannot share {groups} of keys")
    product = left.reshape(batch, groups, heads // groups * rows, depth) @ right
    return product.reshape(batch, heads, rows, right.shape[3])


def attended(q: Any, k: Any, v: Any, scale: float | None, weigh: Callable[[Any], Any]) -> Any:
    """`weigh` makes weights of scores. Elementwise steps and then a softmax become one kernel."""
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "queries, keys and values do not match")
    return _product(weigh(_product(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)), v)


def rotated(x: Any, cos: Any, sin: Any, interleaved: int) -> Any:
    """Turn pairs of each head's first features. `cos` and `sin` have the axes batch, token and pair."""
    pairs, axis = cos.shape[-1], -1 if interleaved else -2
    require(2 * pairs <= x.shape[3], f"{pairs} angles are too many for a head of {x.shape[3]}")
    split = (pairs, 2) if interleaved else (2, pairs)
    cos, sin = (np.expand_dims(widened(one), (1, axis)) for one in (cos, sin))
    signs = np.array([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    part = x[..., : 2 * pairs].reshape(*x.shape[:3], *split)
    turned = (part * cos + np.flip(part, axis) * (sin * signs)).reshape(*x.shape[:3], 2 * pairs)
    return turned if 2 * pairs == x.shape[3] else np.concatenate([turned, x[..., 2 * pairs :]], -1)
