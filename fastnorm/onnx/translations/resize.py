"""Resize, nearest and linear."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm.arrays.arguments import integer, is_float
from fastnorm.arrays.lengths import is_free, scaled
from fastnorm.jobs.resize import ROUNDINGS, Stretch
from fastnorm.onnx.translations.table import Context, listed, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.images import RESIZE

_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
)


def _stretch(length: int, size: int, scale: float | None, mode: str, rounding: str | None) -> Stretch:
    return Stretch(
        length,
        integer("the node", "each size", size, 1),
        scale,
        offset=0.0 if mode in ("asymmetric", "align_corners") else 0.5,
        shift=0.5 if mode == "tf_half_pixel_for_nn" else 0.0,
        rounding=rounding,
        # The standard divides by length * scale - 1; ONNX Runtime and PyTorch round that down first, as here.
        corners=mode == "align_corners",
        divides=True,
        symmetric=mode == "half_pixel_symmetric",
        lone_is_first=mode == "pytorch_half_pixel",
    )


def _changes(axis: int, rank: int, length: int, size: int, scale: float | None) -> bool:
    """Free lengths count as changed whatever their values, except a batch's, which hardly ever is."""
    if scale is not None:
        return scale != 1
    return (is_free(size - length) and (axis > 0 or rank < 3)) or size != length


def _sizes_and_scales(
    lengths: list[int], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], Sequence[float | None]]:
    """A scale of None is the size over the length."""
    require(
        sorted((len(scales), len(sizes))) == [0, len(lengths)],
        f"either scales or sizes must have {len(lengths)} values",
    )
    if scales:
        require(min(scales) > 0, f"scales must be positive, not {scales}")
        return list(map(scaled, lengths, scales)), scales
    if policy == "stretch":
        return sizes, [None] * len(sizes)
    scales = [size / length if length else 1.0 for size, length in zip(sizes, lengths)]
    scale = min(scales) if policy == "not_larger" else max(scales)
    return [math.floor(scale * length + 0.5) for length in lengths], [scale] * len(lengths)


def _along_two_axes(x: Any, axes: list[int], stretches: tuple[Stretch, ...]) -> Any:
    moved = np.moveaxis(x, axes, (-2, -1))
    image = moved if moved.ndim == 4 else moved.reshape(1, math.prod(moved.shape[:-2]), *moved.shape[-2:])
    resized = apply(RESIZE, image, axes=stretches, nhwc=False)
    return np.moveaxis(resized.reshape(moved.shape[:-2] + resized.shape[2:]), (-2, -1), axes)


# The region and the other attributes concern only cubic mode and tf_crop_and_resize, which are refused.
@translates(
    "Resize",
    antialias=(0,),
    mode=("nearest", "linear"),
    coordinate_transformation_mode=_MODES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(
    _: Context,
    x: Any,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Any:
    require(
        is_float(x.dtype) or (mode == "nearest" and x.dtype.itemsize <= 4),
        f"{mode} resize of {x.dtype} is not supported",
    )
    chosen = normalize_axis_tuple(axes or range(x.ndim), x.ndim)
    found = _sizes_and_scales(
        [x.shape[axis] for axis in chosen], listed(scales), listed(sizes), keep_aspect_ratio_policy
    )
    shape = [dict(zip(chosen, found[0])).get(axis, length) for axis, length in enumerate(x.shape)]
    require(all(length >= 0 for length in shape), f"shape {x.shape} cannot be resized to {shape}")
    if 0 in shape:
        return np.empty(shape, x.dtype)
    require(x.size, "an empty axis cannot be resized")
    options = coordinate_transformation_mode, nearest_mode if mode == "nearest" else None
    changed = {
        axis: _stretch(x.shape[axis], size, scale, *options)
        for axis, size, scale in zip(chosen, *found)
        if _changes(axis, x.ndim, x.shape[axis], size, scale)
    }
    # The kernel takes two axes at a time, so a vector gets another.
    front = int(x.ndim == 1)
    x, changed = x[None] if front else x, {axis + front: one for axis, one in changed.items()}
    while changed:
        two = sorted(sorted(range(x.ndim), key=lambda axis: axis in changed)[-2:])
        x = _along_two_axes(
            x,
            two,
            tuple(
                changed.pop(axis, Stretch(x.shape[axis], x.shape[axis], rounding=options[1])) for axis in two
            ),
        )
    return x[0] if front else x
