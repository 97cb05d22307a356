"""Resizing."""

# mypy cannot see that only arrays get past has_operand.
# mypy: disable-error-code="arg-type, return-value"

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fastnorm.functional import pillow
from fastnorm.functional.inputs import delivered
from fastnorm.launch.resize import photos
from fastnorm.launch.resize import resize as resizing
from fastnorm.launch.resize.axes import Scale, Size
from fastnorm.operand.calls import has_operand, on_operands, resized_image
from fastnorm.operand.hints import Array, Input


def resize(
    x: Input[Array],
    size: Size | None = None,
    *,
    scale: Scale | None = None,
    mode: str = "bilinear",
    align_corners: bool = False,
    antialias: bool = False,
    channel_axis: int = 1,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Resize a batch of signals, images or volumes to `size`, or by `scale`, like PyTorch's ``interpolate``.

    `mode` is ``"linear"`` for 3 axes, ``"bilinear"`` or ``"bicubic"`` for 4, ``"trilinear"`` for 5, or
    ``"nearest"`` for any of them. With `antialias`, the filter is as much wider as an axis shrinks.

    Examples
    --------
    >>> fn.resize(np.float32([[[[0, 4]]]]), (1, 5), align_corners=True)
    array([[[[0., 1., 2., 3., 4.]]]], dtype=float32)
    >>> fn.resize(np.ones((1, 8, 4, 6, 6), np.float32), scale=2, mode="trilinear").shape
    (1, 8, 8, 12, 12)
    """
    if has_operand(x, size, scale, out):
        return on_operands(resizing.resize, locals())
    return resizing.resize(
        x,
        size,
        scale=scale,
        mode=mode,
        align_corners=align_corners,
        antialias=antialias,
        channel_axis=channel_axis,
        out=out,
    )


def resize_image(
    image: Input[Array],
    size: Sequence[int],
    *,
    mode: str = "bilinear",
    antialias: bool = True,
    out: Array | np.ndarray | None = None,
) -> Array:
    """Resize one image to `size` (height, width), as Pillow does, and keep its dtype.

    `image` has the axes (height, width) or (height, width, channels), and holds uint8, uint16 or floats.
    `mode` is ``"bilinear"``, ``"bicubic"``, ``"lanczos"`` or ``"nearest"``, which copies values of any type.
    Without `antialias`, the filters are as in :func:`resize`.

    An array's channels are resized each on its own, as in OpenCV: a fourth is not taken for alpha.
    A Pillow image gives the array of what its own ``resize`` gives. So RGBA and LA weight their colours by
    alpha, and P and 1 always take the nearest pixel. PA is refused unless `mode` is ``"nearest"``.

    Examples
    --------
    >>> fn.resize_image(np.uint8([[0, 0, 255, 255]]), (1, 2))
    array([[ 36, 219]], dtype=uint8)
    >>> fn.resize_image(np.array([[7, 9]]), (1, 4), mode="nearest")
    array([[7, 7, 9, 9]])
    """
    if image_mode := pillow.mode_of(image):
        return delivered("resize_image", pillow.resize_image(image, image_mode, size, mode, antialias), out)
    if has_operand(image, out):
        return resized_image(image, size, mode, antialias, out)
    return photos.resize_image(image, size, mode=mode, antialias=antialias, out=out)
