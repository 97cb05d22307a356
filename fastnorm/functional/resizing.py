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
    """Resize a batch of signals, images or volumes, as PyTorch's ``interpolate`` does.

    Parameters
    ----------
    x : array_like
        The input, of shape (batch, channels, ...), with one to three spatial axes.
    size : int or sequence of int, optional
        The new length of every spatial axis, or of each. Give either this or `scale`.
    scale : float or sequence of float, optional
        The factor for every spatial axis, or for each. The new lengths are rounded down.
    mode : {"bilinear", "bicubic", "linear", "trilinear", "nearest"}
        Signals take ``"linear"``, images ``"bilinear"`` or ``"bicubic"``, and volumes ``"trilinear"``.
        All take ``"nearest"``.
    align_corners : bool
        Whether the centres of the corner pixels keep their places, and not their outer edges.
        It cannot go with ``"nearest"``.
    antialias : bool
        Whether the filter widens by the factor that an axis shrinks by. It cannot go with ``"nearest"``.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The resized batch. It holds floats even if `x` holds integers; :func:`resize_image` keeps those.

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
    """Resize one image, as Pillow does, and keep its dtype.

    An array's channels are each resized on their own, as in OpenCV, so a fourth is not taken for alpha.
    A Pillow image gives the array of what its own ``resize`` gives: RGBA and LA weight their colours by
    alpha, and P and 1 always take the nearest pixel. PA is refused unless `mode` is ``"nearest"``.

    Parameters
    ----------
    image : array_like or PIL.Image.Image
        The image, of shape (height, width) or (height, width, channels). It holds uint8, uint16 or floats.
    size : (int, int)
        The new height and width. Pillow and OpenCV take them in the other order.
    mode : {"bilinear", "bicubic", "lanczos", "nearest"}
        The filter. ``"nearest"`` only copies values, so it takes other dtypes too.
    antialias : bool
        Whether the filter widens as the image shrinks. Without it, the filters are those of :func:`resize`.
    out : ndarray or Tensor, optional
        Where to write the result; see :ref:`out`.

    Returns
    -------
    ndarray or Tensor
        The resized image, with the channels and the dtype of `image`.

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
