"""What the attention operators share. Values by head have the axes batch, head, token and feature."""

from collections.abc import Callable
from typing import Any

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.onnx.translations.table import require, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.attention import ROTATE
from fastnorm.operators.options import RotateOptions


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


def rotated(x: Any, cos: Any, sin: Any, interleaved: int) -> Any:
    """Turn pairs of each head's first features. `cos` and `sin` have the axes batch, token and pair."""
    require(is_float(x.dtype), f"it turns floats, not {x.dtype}")
    require(
        cos.ndim == 3
        and cos.shape == sin.shape
        and all(same(a, b) or a == 1 for a, b in zip(cos.shape, x.shape[::2]))
        and 2 * cos.shape[2] <= x.shape[3],
        f"angles of shape {cos.shape} do not fit heads of {x.shape}",
    )
    wide = widened(x)
    angles = (one.astype(wide.dtype, copy=False)[:, None] for one in (cos, sin))
    return apply(ROTATE, wide, *angles, options=RotateOptions(bool(interleaved))).astype(x.dtype, copy=False)
