"""Resizing."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from fastnorm.arrays.arguments import as_array, is_masked
from fastnorm.functional import pillow
from fastnorm.functional.inputs import delivered
from fastnorm.launch.resize.axes import Scale, Size
from fastnorm.launch.resize.photos import photo_options
from fastnorm.launch.resize.resize import resize_options
from fastnorm.operand.calls import as_input, call
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Traced
from fastnorm.operators.options import ImageResizeOptions, ResizeOptions
from fastnorm.operators.resize import NEAREST_IMAGE, RESIZE, RESIZE_IMAGE
from fastnorm.replay import cached


@cached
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
    images = as_input("resize", "x", x)
    options = resize_options(images.shape, size, scale, mode, align_corners, antialias, channel_axis)
    return call(RESIZE, (images,), ResizeOptions(**options), out)


def _resize_pixels(
    pixels: Traced, size: Sequence[int], mode: str, antialias: bool, out: Operand | np.ndarray | None = None
) -> Any:
    options = ImageResizeOptions(**photo_options(pixels.shape, pixels.dtype, size, mode, antialias))
    return call(NEAREST_IMAGE if mode == "nearest" else RESIZE_IMAGE, (pixels,), options, out)


@cached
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
        picture, resize_pixels = cast("pillow.Picture", image), partial(_resize_pixels, antialias=antialias)
        resized = pillow.resize_image(picture, image_mode, size, mode, antialias, resize_pixels)
        return delivered("resize_image", resized, out)
    if is_masked(image):
        raise TypeError("resize_image: image is a masked array; fill it first, with its filled method")
    pixels = cast(Traced, image) if isinstance(image, Operand) else as_array(image)
    return _resize_pixels(pixels, size, mode, antialias, out)
