"""Resizing."""

# mypy cannot see that only arrays get past has_operand.
# mypy: disable-error-code="arg-type, return-value"

from __future__ import annotations

import numpy as np

from fastnorm.arrays.arguments import Pair
from fastnorm.jobs import resize as resizing
from fastnorm.jobs.resize import Scale
from fastnorm.operand.calls import has_operand, on_operands
from fastnorm.operand.hints import Array, Input


def resize(
    x: Input[Array],
    size: int | Pair | None = None,
    *,
    scale: Scale | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Resize a batch of images to `size` (height, width), or by `scale`, as PyTorch's ``interpolate`` does.

    `mode` is ``"bilinear"`` or ``"nearest"``. There is no antialiasing.

    Examples
    --------
    >>> fn.resize(np.float32([[[[0, 4]]]]), (1, 5), align_corners=True)
    array([[[[0., 1., 2., 3., 4.]]]], dtype=float32)
    """
    if has_operand(x, size, scale, out):
        return on_operands(resizing.resize, locals())
    return resizing.resize(
        x, size, scale=scale, mode=mode, align_corners=align_corners, channel_axis=channel_axis, out=out
    )
