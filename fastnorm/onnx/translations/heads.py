"""The attention operators share these. Values split by head have the axes batch, head, token and feature."""

from collections.abc import Callable

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.table import widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.attention import ROTATE
from fastnorm.operators.base import Traced
from fastnorm.operators.options import RotateOptions


def by_head(x: Traced, heads: int) -> Traced:
    if x.ndim == 4:
        return x
    require(x.ndim == 3 and heads > 0 == x.shape[2] % heads, f"shape {x.shape} does not hold {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)


def by_token(x: Traced) -> Traced:
    batch, heads, tokens, size = x.shape
    return x.swapaxes(1, 2).reshape(batch, tokens, heads * size)


def shared_product(left: Traced, right: Traced) -> Traced:
    """Multiply grouped heads. The left heads that share a right head become rows of one product."""
    (batch, heads, rows, depth), groups = left.shape, right.shape[1]
    require(groups and not heads % groups, f"{heads} heads of queries cannot share {groups} of keys")
    product = left.reshape(batch, groups, heads // groups * rows, depth) @ right
    return product.reshape(batch, heads, rows, right.shape[3])


def attended(
    q: Traced, k: Traced, v: Traced, scale: float | None, weigh: Callable[[Traced], Traced]
) -> Traced:
    """Compute attention. `weigh` maps scores to weights; elementwise steps and a softmax fuse."""
    require(q.shape[0] == k.shape[0] and k.shape[:3] == v.shape[:3], "queries, keys and values do not match")
    q, k, v = map(widened, (q, k, v))
    return shared_product(
        weigh(shared_product(q, k.mT) * (q.shape[3] ** -0.5 if scale is None else scale)), v
    )


def rotated(x: Traced, cos: Traced, sin: Traced, interleaved: int) -> Traced:
    """Rotate pairs of each head's first features. `cos` and `sin` have the axes batch, token and pair."""
    require(is_float(x.dtype), f"it rotates floats, not {x.dtype}")
    require(
        cos.ndim == 3
        and cos.shape == sin.shape
        and all(same(a, b) or a == 1 for a, b in zip(cos.shape, x.shape[::2]))
        and 2 * cos.shape[2] <= x.shape[3],
        f"angles of shape {cos.shape} do not fit heads of {x.shape}",
    )
    wide = widened(x)
    angles = (table.astype(wide.dtype, copy=False)[:, None] for table in (cos, sin))
    return apply(ROTATE, wide, *angles, options=RotateOptions(bool(interleaved))).astype(x.dtype, copy=False)
