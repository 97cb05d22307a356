"""What the attention operators share. Values by head have the axes batch, head, token and feature."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fastnorm.onnx.translations.table import require, widened


def by_head(x: Any, heads: int) -> Any:
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads > 0 == x.shape[2] % heads, f"shape {x.shape} does not hold {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def by_token(x: Any) -> Any:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def shared_product(left: Any, right: Any) -> Any:
    """The heads on the left that share one on the right are rows of one product."""
    (batch, heads, rows, depth), groups = left.shape, right.shape[1]
    require(groups and not heads % groups, f"{heads} heads of queries cannot share {groups} of keys")
    product = left.reshape(batch, groups, heads // groups * rows, depth) @ right
    return product.reshape(batch, heads, rows, right.shape[3])


def attended(q: Any, k: Any, v: Any, scale: float | None, weigh: Callable[[Any], Any]) -> Any:
    """`weigh` makes weights of scores. Elementwise steps and then a softmax become one kernel."""
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "queries, keys and values do not match")
    q, k, v = map(widened, (q, k, v))
    return shared_product(
        weigh(shared_product(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)), v
    )


def _partners(x: Any, interleaved: int) -> Any:
    """Each feature's place has the other of its pair."""
    if not interleaved:
        return np.flip(x, -2)
    # Flipping pairs would leave the kernels rows of two elements.
    places = np.arange(x.shape[-1])
    return np.where(
        places % 2 == 0,
        np.concatenate([x[..., 1:], x[..., :1]], -1),
        np.concatenate([x[..., -1:], x[..., :-1]], -1),
    )


def rotated(x: Any, cos: Any, sin: Any, interleaved: int) -> Any:
    """Turn pairs of each head's first features. `cos` and `sin` have the axes batch, token and pair."""
    pairs, cos, sin = cos.shape[-1], cos[:, None], sin[:, None]
    require(2 * pairs <= x.shape[3], f"{pairs} angles are too many for a head of {x.shape[3]}")
    part, rest = np.split(x, [2 * pairs], -1)
    if interleaved:
        a, b = part[..., ::2], part[..., 1::2]
        turned = np.stack([a * cos - b * sin, b * cos + a * sin], -1)
    else:
        halves, signs = part.reshape(*x.shape[:3], 2, pairs), np.array([[-1], [1]], sin.dtype)
        turned = halves * cos[..., None, :] + np.flip(halves, -2) * (sin[..., None, :] * signs)
    turned = turned.reshape(part.shape)
    return np.concatenate([turned, rest], -1) if rest.shape[3] else turned
