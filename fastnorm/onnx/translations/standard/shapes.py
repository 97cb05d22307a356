"""These operators make, convert or rearrange values."""

import itertools
import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastnorm.arrays.arguments import is_float, is_real
from fastnorm.arrays.lengths import LONGEST
from fastnorm.arrays.region import broadcast_shapes
from fastnorm.graph.translating import as_tracer, require
from fastnorm.onnx.element_types import element_type, is_known_type
from fastnorm.onnx.translations.standard.casts import cast
from fastnorm.onnx.translations.table import Context, along, listed, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.elementwise import CAST, ROUNDING_CAST
from fastnorm.operators.options import CastOptions
from fastnorm.operators.shapes import BIT_CAST


def _is_supported(array: np.ndarray) -> bool:
    return is_real(array.dtype)


translates("Identity")(lambda _, x: x)
translates("Concat")(lambda _, *parts, axis: parts[0] if len(parts) == 1 else np.concatenate(parts, axis))
translates("Transpose")(lambda _, x, *, perm=None: x.transpose(perm))
translates("Unsqueeze")(
    lambda _, x, given=None, *, axes=None: np.expand_dims(x, listed(axes) or listed(given))
)
translates("Squeeze")(
    lambda _, x, given=None, *, axes=None: x.squeeze(tuple(listed(axes) or listed(given)) or None)
)
translates("Expand")(lambda _, x, shape: np.broadcast_to(x, broadcast_shapes(x.shape, listed(shape))))
translates("Tile")(lambda _, x, repeats: np.tile(x, listed(repeats)))
translates("Size", keeps_type=False)(lambda context, x: context.number(x.size))
translates("Shape", keeps_type=False)(
    lambda context, x, *, start=0, end=None: context.trace.lengths(x.shape[start:end])
)
# Saturation and the rounding mode concern only 8-bit floats, which are refused.
translates("CastLike", keeps_type=False)(
    lambda _, x, target, *, saturate=1, round_mode="up": cast(x, target.dtype)
)
translates("Cast", keeps_type=False, to=is_known_type)(
    lambda _, x, *, to, saturate=1, round_mode="up": cast(x, np.dtype(element_type(to)))
)


@translates("Constant", keeps_type=False, value=_is_supported)
def _constant(
    context: Context,
    *,
    value: np.ndarray | None = None,
    value_float: float | None = None,
    value_floats: list[float] | None = None,
    value_int: int | None = None,
    value_ints: list[int] | None = None,
) -> Traced:
    given = zip((value, value_float, value_floats, value_int, value_ints), (None, "f4", "f4", "i8", "i8"))
    arrays = [np.asarray(attribute, dtype) for attribute, dtype in given if attribute is not None]
    require(len(arrays) == 1, f"it must have one value, not {len(arrays)}")
    return arrays[0]


@translates("ConstantOfShape", keeps_type=False, value=_is_supported)
def _constant_of_shape(context: Context, shape: Traced, *, value: np.ndarray | None = None) -> Traced:
    return context.full(listed(shape), np.zeros((), np.float32) if value is None else value)


def _float_range(context: Context, first: Traced, last: Traced, step: Traced) -> Traced:
    """Only the count is asked for: as an integer it is a free length, where floats would be constants."""
    steps = np.ceil((last - first) / step)
    count = np.where(abs(steps) < np.inf, steps.clip(0, 2.0**59), -1.0).astype(np.int64).item()
    require(count >= 0, "delta must not be 0, and the range must be finite")
    return context.arange(count).astype(np.float64) * step + first


def _whole_number(number: Traced) -> int | None:
    """Return a float's value, if that is an integer or a length and is known before any step runs."""
    value = as_tracer(number).value
    if cast := value.made_by(CAST) or value.made_by(ROUNDING_CAST):
        value = cast.source
    found = None if value.elements is None else value.elements.item()
    if type(found) is float:
        found = int(found) if found.is_integer() else None
    exact = 2 << np.finfo(number.dtype).nmant if number.dtype.kind == "f" else 0
    return found if found is not None and -exact < found < exact else None


# Floats are counted out in float64, which is enough for every stash_type.
@translates("Range")
def _range(context: Context, start: Traced, limit: Traced, delta: Traced, *, stash_type: int = 1) -> Traced:
    ends = start, limit, delta
    first, last, step = [_whole_number(end) if is_float(start.dtype) else end.item() for end in ends]
    if first is None or last is None or step is None:
        return _float_range(context, *(end.reshape(()).astype(np.float64) for end in ends))
    require(step, "delta must not be 0")
    positions = context.arange(max(-((first - last) // step), 0))
    offset, spacing = map(context.number, (first, step))
    return (positions * spacing + offset).astype(start.dtype, copy=False)


@translates("Reshape")
def _reshape(_: Context, x: Traced, shape: Traced, *, allowzero: int = 0) -> Traced:
    lengths = listed(shape)
    require(all(length >= -1 for length in lengths), f"shape {lengths} has a length below -1")
    return x.reshape(
        [length if length or allowzero else x.shape[axis] for axis, length in enumerate(lengths)]
    )


@translates("Flatten")
def _flatten(_: Context, x: Traced, *, axis: int = 1) -> Traced:
    require(-x.ndim <= axis <= x.ndim, f"axis {axis} is out of bounds for shape {x.shape}")
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@translates("Split")
def _split(
    context: Context,
    x: Traced,
    given: Traced | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
) -> tuple[Traced, ...]:
    length, count = x.shape[normalize_axis_index(axis, x.ndim)], context.outputs
    require(num_outputs in (None, count), f"num_outputs is {num_outputs}, but it has {count} outputs")
    chunk = -(-length // count)
    sizes = (
        listed(split)
        or listed(given)
        or [max(min(chunk, length - chunk * index), 0) for index in range(count)]
    )
    require(len(sizes) == count, f"it has {count} outputs, but lengths for {len(sizes)}")
    require(sum(sizes) == length and min(sizes) >= 0, f"parts of {sizes} do not make up a length of {length}")
    return tuple(np.split(x, list(itertools.accumulate(sizes))[:-1], axis))


# ONNX Runtime reads these ends as "all the way", also when it goes backwards.
_UNBOUNDED = 2**31 - 1, 2**63 - 1
_LONGEST_STEP = 2**40


@translates("Slice")
def _slice(
    _: Context,
    x: Traced,
    starts: Traced,
    ends: Traced,
    axes: Traced | None = None,
    steps: Traced | None = None,
) -> Traced:
    key, count = [slice(None)] * x.ndim, starts.size
    chosen = normalize_axis_tuple(listed(axes) or range(count), x.ndim)
    for axis, start, end, step in zip(
        chosen, listed(starts), listed(ends), listed(steps) or [1] * count, strict=True
    ):
        if step < 0 < end and end in _UNBOUNDED:
            end = None
        # A larger step takes the same one element, and its strides could overflow.
        step = min(max(step, -_LONGEST_STEP), _LONGEST_STEP)
        # Going backwards, ONNX moves a start before the first element onto it; Python takes nothing.
        key[axis] = slice(max(start, -x.shape[axis]), end, step)
    return x[tuple(key)]


@translates("OneHot", keeps_type=False)
def _one_hot(context: Context, indices: Traced, depth: Traced, values: Traced, *, axis: int = -1) -> Traced:
    count, axis = depth.astype(np.int64, copy=False).item(), normalize_axis_index(axis, indices.ndim + 1)
    require(count > 0 and values.shape == (2,), "it needs a positive depth, and two values")
    positions = np.expand_dims(indices.astype(np.int64, copy=False), axis)
    positions = np.where(positions < 0, positions + context.number(count), positions)
    return np.where(positions == along(context.arange(count), axis, positions.ndim), values[1], values[0])


@translates("EyeLike", keeps_type=False, dtype=is_known_type)
def _eye_like(context: Context, x: Traced, *, dtype: int | None = None, k: int = 0) -> Traced:
    require(x.ndim == 2, f"x must be a matrix, not of shape {x.shape}")
    rows, columns = map(context.arange, x.shape)
    return (columns - rows[:, None] == k).astype(x.dtype if dtype is None else element_type(dtype))


@translates("CenterCropPad")
def _center_crop_pad(context: Context, x: Traced, shape: Traced, *, axes: list[int] | None = None) -> Traced:
    key, widths = [slice(None)] * x.ndim, [(0, 0)] * x.ndim
    for axis, length in zip(normalize_axis_tuple(axes or range(x.ndim), x.ndim), listed(shape), strict=True):
        require(length >= 0, f"a length must not be negative, and one is {length}")
        if (excess := x.shape[axis] - length) >= 0:
            key[axis] = slice(excess // 2, excess // 2 + length)
        else:
            widths[axis] = -excess // 2, -excess - -excess // 2
    return np.pad(x[tuple(key)], widths)


@translates("BitCast", keeps_type=False, to=is_known_type)
def _bit_cast(_: Context, x: Traced, *, to: int) -> Traced:
    dtype = np.dtype(element_type(to))
    require(dtype.itemsize == x.dtype.itemsize, f"{x.dtype} and {dtype} differ in size")
    return apply(BIT_CAST, apply(ROUNDING_CAST, x, options=CastOptions(x.dtype)), options=CastOptions(dtype))


@translates("Trilu")
def _trilu(context: Context, x: Traced, k: Traced | None = None, *, upper: int = 1) -> Traced:
    require(x.ndim >= 2, f"x must have at least 2 axes, not shape {x.shape}")
    if not x.size:
        return x
    rows, columns = (context.arange(length) for length in x.shape[-2:])
    diagonal = rows[:, None] + (0 if k is None else k.reshape(()).clip(-LONGEST, LONGEST))
    return np.where(columns >= diagonal if upper else columns <= diagonal, x, np.zeros((), x.dtype))


@translates("Pad", mode=("constant", "reflect", "edge", "wrap"))
def _pad(
    context: Context,
    x: Traced,
    pads: Traced,
    value: Traced | None = None,
    axes: Traced | None = None,
    *,
    mode: str = "constant",
) -> Traced:
    chosen, amounts = (
        normalize_axis_tuple(range(x.ndim) if axes is None else listed(axes), x.ndim),
        listed(pads),
    )
    require(len(amounts) == 2 * len(chosen), f"pads must have {2 * len(chosen)} values, not {len(amounts)}")
    widths, kept = [(0, 0)] * x.ndim, [slice(None)] * x.ndim
    for axis, before, after in zip(chosen, amounts, amounts[len(chosen) :]):
        widths[axis] = max(before, 0), max(after, 0)
        # Only ever ask whether an amount is negative, so that one of 0 takes no other plan.
        kept[axis] = slice(-min(0, before), after if after < 0 else None)
        cropped = -min(0, before) - min(0, after)
        require(
            cropped <= x.shape[axis] + sum(widths[axis]) * (mode == "constant"),
            f"pads {amounts} remove too much",
        )
        if mode != "constant":
            context.reserve(8 * sum(widths[axis]))
    fill = 0 if value is None or not value.size else value.reshape(())
    if not x.size and mode != "constant":
        shape = [len(range(length)[part]) + sum(width) for length, part, width in zip(x.shape, kept, widths)]
        require(0 in shape, f"an empty axis cannot be padded in mode {mode}")
        return np.empty(shape, x.dtype)
    if mode == "constant":
        # A negative amount may reach into the other end's padding.
        return np.pad(x, widths, constant_values=fill)[tuple(kept)]
    return np.pad(x[tuple(kept)], widths, mode)  # type: ignore[call-overload]


@translates("DepthToSpace", mode=("DCR", "CRD"))
def _depth_to_space(_: Context, x: Traced, *, blocksize: int, mode: str = "DCR") -> Traced:
    (batch, channels, height, width), block = x.shape, (blocksize, blocksize)
    depth = channels // blocksize**2
    if mode == "DCR":
        moved = x.reshape(batch, *block, depth, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        moved = x.reshape(batch, depth, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    return moved.reshape(batch, depth, height * blocksize, width * blocksize)


@translates("SpaceToDepth", mode=("DCR", "CRD"))
def _space_to_depth(_: Context, x: Traced, *, blocksize: int, mode: str = "DCR") -> Traced:
    batch, channels, height, width = x.shape[:2] + tuple(length // blocksize for length in x.shape[2:])
    moved = x.reshape(batch, channels, height, blocksize, width, blocksize)
    moved = moved.transpose((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return moved.reshape(batch, channels * blocksize**2, height, width)
