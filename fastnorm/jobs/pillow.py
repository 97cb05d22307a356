"""Resize of a Pillow image, whose mode says what its numbers mean. Pillow itself is never imported here."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, TypeGuard

import numpy as np

from fastnorm.arrays.arguments import FLOAT64
from fastnorm.arrays.memory import check_out
from fastnorm.jobs import photos
from fastnorm.jobs.copies import deliver
from fastnorm.jobs.queue import NOW
from fastnorm.jobs.stretches import Size

if TYPE_CHECKING:
    from PIL.Image import Image

# Their numbers name colours, and cannot be averaged.
INDEXED_MODES = "1", "P"
_PREMULTIPLIED = {"RGBA": "RGBa", "LA": "La"}
# In these, a filter cannot simply run over each channel of the image's array.
SPECIAL_MODES = *INDEXED_MODES, *_PREMULTIPLIED, "PA", "LAB", "I"
# The array of a LAB image has signed bytes in its last two channels.
_SIGNS = np.array([0, 128, 128], np.uint8)


def is_pillow_image(value: object) -> TypeGuard[Image]:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _is_translucent(image: Image) -> bool:
    return image.mode in _PREMULTIPLIED and image.getchannel("A").getextrema() != (255, 255)


def resize_image(
    image: Image, size: Size, *, mode: str, antialias: bool, out: np.ndarray | None = None
) -> np.ndarray:
    """The array of the image that Pillow's own ``resize`` gives."""
    shape = image.height, image.width
    height, width = (
        axis.size for axis in photos.photo_options(shape, FLOAT64, size, mode, antialias)["axes"]
    )

    def resized(array: np.ndarray, to: np.ndarray | None = None) -> np.ndarray:
        return photos.resize_image(array, size, mode=mode, antialias=antialias, out=to)

    def by_pillow() -> np.ndarray:
        return np.array(image.resize((width, height), sys.modules["PIL.Image"].Resampling[mode.upper()]))

    if mode == "nearest" or image.mode in INDEXED_MODES or (height, width) == shape:
        # Pillow picks the pixels in less time than it takes to hand them all over.
        result = by_pillow()
    elif image.mode == "PA":
        raise ValueError(
            f"resize_image: the palette indices of a Pillow image of mode PA cannot be averaged; "
            f"use mode='nearest' in place of {mode!r}, or image.convert('RGBA')"
        )
    elif image.mode == "LAB":
        result = resized(np.asarray(image) ^ _SIGNS) ^ _SIGNS
    elif image.mode == "I":
        limits = np.iinfo(np.int32)
        result = np.rint(resized(np.asarray(image, FLOAT64))).clip(limits.min, limits.max).astype(np.int32)
    elif not _is_translucent(image):
        return resized(np.asarray(image), out)
    elif antialias:
        # Dividing by a small alpha would turn a difference of one level into many, so Pillow does all of it.
        result = by_pillow()
    else:
        weighted = image.convert(_PREMULTIPLIED[image.mode])
        pixels = resized(np.asarray(weighted)).tobytes()
        made = sys.modules["PIL.Image"].frombytes(weighted.mode, (width, height), pixels)
        result = np.array(made.convert(image.mode))
    if out is not None:
        check_out("resize_image", out, result.shape, result.dtype)
    return deliver(NOW, result, out)
