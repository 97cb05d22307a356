"""Resize of a Pillow image, whose mode says what its numbers mean. Pillow itself is never imported here."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from fastnorm.arrays.arguments import FLOAT64
from fastnorm.launch.resize import photos
from fastnorm.launch.resize.axes import Size
from fastnorm.operand.syntax import Operand

if TYPE_CHECKING:
    from PIL.Image import Image

    Picture: TypeAlias = Image | np.ndarray

# Their numbers name colours, and cannot be averaged.
_INDEXED_MODES = "1", "P"
_ALPHA_MODES = "RGBA", "LA"
# The array of a LAB image has signed bytes in its last two channels.
_SIGNS = np.array([0, 128, 128], np.uint8)
_INT32 = np.iinfo(np.int32)

Resize = Callable[[np.ndarray], np.ndarray]


def mode_of(value: object) -> str | None:
    """Returns the mode of a Pillow image or of a traced argument that stands for one, or else None."""
    if isinstance(value, Operand):
        return value._image_mode
    if not isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ())):
        return None
    return getattr(value, "mode", None)


def _is_translucent(image: Image) -> bool:
    return image.mode in _ALPHA_MODES and image.getchannel("A").getextrema() != (255, 255)


def _weighted_by_alpha(pixels: np.ndarray, resize: Resize) -> np.ndarray:
    """Both conversions round as Pillow's do. Each treats alpha as a colour whose weight is 255."""
    is_alpha = np.arange(pixels.shape[2]) == pixels.shape[2] - 1
    weights = np.where(is_alpha, np.float32(255), pixels[..., -1:])
    pixels = resize(np.rint(pixels * weights / 255).astype(np.uint8))
    weights = np.where(is_alpha | (pixels[..., -1:] == 0), np.float32(255), pixels[..., -1:])
    return np.minimum(pixels * np.float32(255) / weights, 255).astype(np.uint8)


def _filtered(pixels: np.ndarray, image_mode: str, resize: Resize) -> np.ndarray:
    """`resize` filters each channel on its own. The pixels may be traced."""
    if image_mode == "PA":
        raise ValueError(
            "resize_image: the palette indices of a Pillow image of mode PA cannot be averaged; "
            "use mode='nearest', or image.convert('RGBA')"
        )
    if image_mode == "LAB":
        return resize(pixels ^ _SIGNS) ^ _SIGNS
    if image_mode == "I":
        return np.rint(resize(pixels.astype(np.float64))).clip(_INT32.min, _INT32.max).astype(np.int32)
    return _weighted_by_alpha(pixels, resize) if image_mode in _ALPHA_MODES else resize(pixels)


def resize_image(
    image: Picture,
    image_mode: str,
    size: Size,
    mode: str,
    antialias: bool,
    resize_pixels: Callable[[np.ndarray, tuple[int, int], str], np.ndarray],
) -> np.ndarray:
    """Returns the array of what Pillow's own ``resize`` gives. An `image` that has a shape is traced."""
    shape = image.shape[:2] if isinstance(image, Operand | np.ndarray) else (image.height, image.width)
    height, width = (
        axis.size for axis in photos.photo_options(shape, FLOAT64, size, mode, antialias)["axes"]
    )
    picks = mode == "nearest" or image_mode in _INDEXED_MODES or (height, width) == shape

    def resize(pixels: np.ndarray) -> np.ndarray:
        return resize_pixels(pixels, (height, width), "nearest" if picks else mode)

    if isinstance(image, Operand | np.ndarray):
        return resize(image) if picks else _filtered(image, image_mode, resize)
    is_translucent = not picks and _is_translucent(image)
    # Pillow picks pixels in less time than it takes to hand them all over. And dividing by a small alpha
    # would turn a difference of one level between its filters and ours into many.
    if picks or (is_translucent and antialias):
        return np.array(image.resize((width, height), sys.modules["PIL.Image"].Resampling[mode.upper()]))
    if image_mode in _ALPHA_MODES and not is_translucent:
        return resize(np.asarray(image))
    return _filtered(np.asarray(image), image_mode, resize)
