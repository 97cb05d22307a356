"""Resize runs on the kernels, except that a crop runs as gathers."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm.arrays.arguments import integer, is_float
from fastnorm.arrays.lengths import is_free, nominal, scaled
from fastnorm.graph.translating import require
from fastnorm.launch.resize.axes import LINEAR, ROUNDINGS, Filter, ResizeAxis
from fastnorm.onnx.translations.standard.resampling import (
    antialiased,
    computed_in,
    coordinates,
    float_indices,
    interpolated,
    nearest,
    taken,
)
from fastnorm.onnx.translations.table import Context, along, known_array, listed, required, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import ResizeOptions
from fastnorm.operators.resize import RESIZE

_MODES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
)
_NUDGE = 2.0**-12
# A crop starts and ends at these fractions of an axis.
_Region = Traced | tuple[float, float]


def _resize_axis(length: int, size: int, scale: float | None, mode: str, rounding: str | None) -> ResizeAxis:
    return ResizeAxis(
        length,
        integer("the node", "each size", size, 1),
        scale,
        offset=0.0 if mode in ("asymmetric", "align_corners", "tf_crop_and_resize") else 0.5,
        shift=0.5 if mode == "tf_half_pixel_for_nn" else 0.0,
        rounding=rounding,
        # The standard divides by length * scale - 1; ONNX Runtime and PyTorch round that down first, as here.
        corners=mode in ("align_corners", "tf_crop_and_resize"),
        divides=True,
        symmetric=mode == "half_pixel_symmetric",
        lone_is_first=mode == "pytorch_half_pixel",
    )


def _changes(axis: int, rank: int, length: int, size: int, scale: float | None) -> bool:
    """Free lengths count as changed whatever their values, except the batch size, which seldom changes."""
    if scale is not None:
        return scale != 1
    return (is_free(size - length) and (axis > 0 or rank < 3)) or size != length


def _sizes_and_scales(
    lengths: list[int], scales: list[float], sizes: list[int], policy: str
) -> tuple[list[int], Sequence[float | None]]:
    """A scale of None stands for the size divided by the length."""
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


def _along_axes(x: Traced, axes: list[int], resize_axes: tuple[ResizeAxis, ...], kind: Filter) -> Traced:
    last = tuple(range(-len(axes), 0))
    moved = np.moveaxis(x, axes, last)
    others, plane = moved.shape[: last[0]], moved.shape[last[0] :]
    image = moved if len(others) == 2 else moved.reshape(1, math.prod(others), *plane)
    resized = apply(RESIZE, image, options=ResizeOptions(resize_axes, kind=kind))
    return np.moveaxis(resized.reshape(others + resized.shape[2:]), last, axes)


def _by_kernel(
    x: Traced, changed: dict[int, ResizeAxis], rounding: str | None, kind: Filter = LINEAR
) -> Traced:
    # The kernel takes two axes at a time, or three of a volume, so a vector gets a second axis.
    front, count = int(x.ndim == 1), 2 if x.ndim < 5 else 3
    x, changed = x[None] if front else x, {axis + front: resize for axis, resize in changed.items()}
    while changed:
        some = sorted(sorted(range(x.ndim), key=lambda axis: axis in changed)[-count:])
        kept = [ResizeAxis(x.shape[axis], x.shape[axis], rounding=rounding) for axis in some]
        x = _along_axes(x, some, tuple(map(changed.pop, some, kept)), kind)
    return x[0] if front else x


def _gather_order(changed: dict[int, ResizeAxis]) -> list[int]:
    """A gather along the last axis moves single elements, so it goes where there are fewest."""
    grows = sum(nominal(resize.size) - nominal(resize.length) for resize in changed.values()) >= 0
    return sorted(changed, reverse=grows)


def _nearest_by_indices(context: Context, x: Traced, changed: dict[int, ResizeAxis]) -> Traced:
    """Resize types other than floats. The kernel resizes the indices, so the same pixels are picked."""
    for axis in _gather_order(changed):
        indices = float_indices(context, x.shape[axis])
        x = taken(context, x, axis, _by_kernel(indices, {0: changed[axis]}, changed[axis].rounding))
    return x


def _by_gathers(
    context: Context,
    x: Traced,
    changed: dict[int, ResizeAxis],
    kind: Filter,
    regions: dict[int, _Region],
    fill: float,
) -> Traced:
    centers = {axis: coordinates(context, resize, regions[axis]) for axis, resize in changed.items()}
    for axis in _gather_order(changed):
        if rounding := changed[axis].rounding:
            x = nearest(context, x, axis, centers[axis], rounding)
        elif kind.antialias:
            x = antialiased(context, x, axis, changed[axis], centers[axis], kind)
        else:
            x = interpolated(context, x, axis, centers[axis], kind)
    for axis in regions:
        is_inside = (centers[axis] >= 0) & (centers[axis] <= context.number(changed[axis].length - 1))
        x = np.where(along(is_inside, axis, x.ndim), x, np.array(fill).astype(x.dtype))
    return x


def _regions(roi: Traced | None, axes: Sequence[int]) -> dict[int, _Region]:
    """Return the regions that may differ from their whole axis."""
    problem = f"roi must have {2 * len(axes)} values"
    roi = required(roi, problem)
    require(roi.shape == (2 * len(axes),), problem)
    pairs = zip(axes, (roi[index :: len(axes)].astype(np.float64) for index in range(len(axes))))
    return {axis: pair for axis, pair in pairs if known_array(pair) is None or listed(pair) != [0, 1]}


def _as_integers(y: Traced, dtype: np.dtype, truncates: bool) -> Traced:
    """ONNX Runtime truncates a plain linear resize, and rounds an antialiased one."""
    # The nudge keeps an even area from losing a level to rounding errors.
    whole = np.where(y < 0, np.ceil(y - _NUDGE), np.floor(y + _NUDGE)) if truncates else np.floor(y + 0.5)
    return whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@translates(
    "Resize",
    mode=("nearest", "linear", "cubic"),
    coordinate_transformation_mode=_MODES,
    nearest_mode=ROUNDINGS,
    keep_aspect_ratio_policy=("stretch", "not_larger", "not_smaller"),
)
def _resize(
    context: Context,
    x: Traced,
    roi: Traced | None = None,
    scales: Traced | None = None,
    sizes: Traced | None = None,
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
) -> Traced:
    require(
        is_float(x.dtype) or mode == "nearest" or (x.dtype != bool and x.dtype.itemsize <= 4),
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
    rounding = nearest_mode if mode == "nearest" else None
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    # As in ONNX Runtime and PyTorch, scales that are too near 1 to add a pixel change nothing.
    if not crops and all(scale and 1 <= scale < 2 for scale in found[1]) and tuple(shape) == x.shape:
        return x
    regions = _regions(roi, chosen) if crops else {}
    changed = {
        axis: _resize_axis(x.shape[axis], size, scale, coordinate_transformation_mode, rounding)
        for axis, size, scale in zip(chosen, *found)
        if axis in regions or _changes(axis, x.ndim, x.shape[axis], size, scale)
    }
    if crops:  # a lone output lies in the middle, also of a whole axis
        regions = {axis: regions.get(axis, (0.0, 1.0)) for axis in changed}
    is_bilinear = mode == "linear" and not antialias
    kind = Filter(1 + (mode == "cubic"), bool(antialias), bool(exclude_outside), cubic_coeff_a)
    if rounding or is_bilinear:
        kind = LINEAR
    else:  # a pass over the channels is too costly to take just because their new number is free
        changed = {
            axis: resize
            for axis, resize in changed.items()
            if axis in regions or resize.scale or is_free(resize.length) or resize.size != resize.length
        }
    if crops:
        y = _by_gathers(context, x, changed, kind, regions, extrapolation_value)
    elif rounding and not is_float(x.dtype):
        y = _nearest_by_indices(context, x, changed)
    elif antialias and not is_float(x.dtype):
        # As in ONNX Runtime and Pillow, the pixels are integers again after each axis.
        y = x
        for axis in sorted(changed, reverse=True):
            resized = _by_kernel(y.astype(computed_in(x)), {axis: changed[axis]}, None, kind)
            y = _as_integers(resized, x.dtype, False)
    else:
        y = _by_kernel(x.astype(computed_in(x), copy=False), changed, rounding, kind)
    return y if y.dtype == x.dtype else _as_integers(y, x.dtype, is_bilinear)
