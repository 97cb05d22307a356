"""These operators write or add elements at indices. Each scatters along the second of three axes."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import same
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.standard.gathers import check_coordinates, check_indices, grid_of
from fastnorm.onnx.translations.table import Context, along, listed, translates, widened
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import ScatterOptions
from fastnorm.operators.scatter import COMBINATIONS, SCATTER

_REDUCTIONS = "none", "mean", *COMBINATIONS


def scattered(
    context: Context,
    x: Traced,
    positions: Traced,
    updates: Traced,
    reduction: str = "none",
    wraps: bool = True,
) -> Traced:
    check_indices(positions)
    require(updates.dtype == x.dtype, f"updates must have dtype {x.dtype}, not {updates.dtype}")
    if updates.size and not x.size:  # a step with an empty result is never run
        raise IndexError("index 0 is out of range, as is any other: the axis is empty")
    if reduction != "mean":
        return apply(
            SCATTER,
            x,
            positions.astype(np.int64, copy=False),
            updates,
            options=ScatterOptions(reduction, wraps),
        )
    # The old element counts as one more update. Integers' sums must not wrap.
    dtype = widened(x).dtype if is_float(x.dtype) else np.dtype(f"{x.dtype.kind}8")
    sums = scattered(context, x.astype(dtype), positions, updates.astype(dtype), "add")
    ones, more = (context.full(tensor.shape, np.ones((), dtype)) for tensor in (x, updates))
    counts = scattered(context, ones, positions, more, "add")
    return sums / counts if is_float(dtype) else sums // counts


def _flat_indices(context: Context, indices: Sequence[Traced], lengths: Sequence[int]) -> Traced:
    """Combine coordinates into flat indices. Looking each one up checks its range."""
    if len(lengths) == 1:
        return indices[0]
    total = context.number(0)
    for index, length in zip(indices, lengths):
        total = total * context.number(length) + context.arange(length)[index]
    return total


def _as_three_axes(x: Traced, axis: int) -> Traced:
    return x.reshape(math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :]))


# PyTorch exports an assignment to a slice as this.
@translates("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(
    context: Context, x: Traced, indices: Traced, updates: Traced, *, reduction: str = "none"
) -> Traced:
    check_coordinates(x, indices)
    *batch, depth = indices.shape
    lengths, row = x.shape[: int(depth)], x.shape[int(depth) :]
    require(updates.shape == (*batch, *row), f"updates must have shape {(*batch, *row)}, not {updates.shape}")
    if not math.prod(batch):
        return x
    positions = _flat_indices(context, [indices[..., axis] for axis in range(depth)], lengths)
    parts = (x, lengths, row), (np.broadcast_to(positions, batch), batch, ()), (updates, batch, row)
    x3, positions, updates = (tensor.reshape(1, math.prod(a), math.prod(b)) for tensor, a, b in parts)
    return scattered(context, x3, positions, updates, reduction).reshape(x.shape)


@translates("Scatter")
@translates("ScatterElements", reduction=_REDUCTIONS)
def _scatter_elements(
    context: Context, x: Traced, indices: Traced, updates: Traced, *, axis: int = 0, reduction: str = "none"
) -> Traced:
    check_indices(indices)
    axis = normalize_axis_index(axis, x.ndim)
    require(
        indices.ndim == x.ndim and indices.shape == updates.shape,
        f"indices of shape {indices.shape} do not fit shape {x.shape} and updates of {updates.shape}",
    )
    if not indices.size:
        return x
    if all(same(x.shape[index], indices.shape[index]) for index in range(x.ndim) if index != axis):
        parts = [_as_three_axes(tensor, axis) for tensor in (x, indices, updates)]
    else:
        positions = _flat_indices(context, grid_of(context, indices, axis), x.shape)
        parts = [tensor.reshape(1, tensor.size, 1) for tensor in (x, positions, updates)]
    return scattered(context, parts[0], parts[1], parts[2], reduction).reshape(x.shape)


@translates("TensorScatter", mode=("linear", "circular"))
def _tensor_scatter(
    context: Context,
    cache: Traced,
    update: Traced,
    starts: Traced | None = None,
    *,
    axis: int = -2,
    mode: str = "linear",
) -> Traced:
    axis = normalize_axis_index(axis, cache.ndim)
    (batch, *others), length = cache.shape[:axis] or (0,), cache.shape[axis]
    require(
        axis
        and update.ndim == cache.ndim
        and update.shape[axis] <= length
        and update.shape == (batch, *others, update.shape[axis], *cache.shape[axis + 1 :]),
        f"an update of shape {update.shape} does not fit {cache.shape} along axis {axis}",
    )
    if not update.size:
        return cache
    count = update.shape[axis]
    positions = context.arange(count) + (0 if starts is None else starts.reshape(batch, 1, 1))
    if mode == "circular":
        positions = positions % context.number(length)
    positions = np.broadcast_to(positions, (batch, math.prod(others), count)).reshape(-1, count, 1)
    return scattered(
        context, _as_three_axes(cache, axis), positions, _as_three_axes(update, axis), wraps=False
    ).reshape(cache.shape)


def window_starts(
    context: Context,
    image: Sequence[int],
    kernel: Sequence[int],
    dilations: list[int] | None,
    pads: list[int] | None,
    strides: list[int] | None,
) -> list[Traced]:
    """Return the coordinates along each axis of the padded image, by kernel tap and then by window."""
    rank, found = len(image), []
    dilations, pads, strides = dilations or [1] * rank, pads or [0] * 2 * rank, strides or [1] * rank
    fits = len(kernel) == len(dilations) == len(strides) == rank and len(pads) == 2 * rank
    require(
        fits and min(*kernel, *dilations, *strides) > 0 <= min(pads), f"its window does not fit {rank} axes"
    )
    for axis, (length, size, dilation, stride) in enumerate(zip(image, kernel, dilations, strides)):
        count = (length + pads[axis] + pads[rank + axis] - dilation * (size - 1) - 1) // stride + 1
        require(count > 0, f"a window of {list(kernel)} does not fit an image of {list(image)}")
        taps = along(context.arange(size) * dilation, axis, 2 * rank)
        found.append(taps + along(context.arange(count) * stride, axis, rank))
    return found


@translates("Col2Im")
def _col2im(
    context: Context,
    x: Traced,
    size: Traced,
    block: Traced,
    *,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    strides: list[int] | None = None,
) -> Traced:
    image, kernel = listed(size), listed(block)
    starts, pads = (
        window_starts(context, image, kernel, dilations, pads, strides),
        pads or [0] * 2 * len(image),
    )
    padded = [length + before + after for length, before, after in zip(image, pads, pads[len(image) :])]
    positions, taps = _flat_indices(context, starts, padded), math.prod(kernel)
    require(
        x.ndim == 3 and not x.shape[1] % taps and same(taps * x.shape[2], positions.size),
        f"columns of shape {x.shape} do not make an image of {image} from blocks of {kernel}",
    )
    planes = x.shape[0], x.shape[1] // taps
    zeros = context.zeros((math.prod(planes), math.prod(padded), 1), x.dtype)
    sums = scattered(
        context, zeros, positions.reshape(1, -1, 1), x.reshape(zeros.shape[0], positions.size, 1), "add"
    )
    crop = [slice(before, before + length) for before, length in zip(pads, image)]
    return sums.reshape(*planes, *padded)[(slice(None), slice(None), *crop)]
