"""These operators read elements at indices."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.graph.translating import require
from fastnorm.onnx.translations.table import Context, along, known_array, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import GatherOptions
from fastnorm.operators.products import GROUPED_PRODUCT
from fastnorm.operators.shapes import GATHER


def check_indices(indices: Traced) -> None:
    """Refuse uint64 too, because its largest values would pass for negative."""
    if indices.dtype.kind not in "iu" or indices.dtype == np.uint64:
        raise ValueError(f"indices must be integers that int64 holds, not {indices.dtype}")


def rows_of(table: Traced, *indices: Traced) -> Traced:
    """Return ``table[*indices]``, except that a negative index is out of range."""
    for index in indices:
        check_indices(index)
    require(table.ndim >= len(indices), f"shape {table.shape} has too few axes for its indices")
    return apply(GATHER, table, *indices, options=GatherOptions(wraps=False))


def up_to(context: Context, counts: Traced, limit: int) -> Traced:
    """Return the counts unchanged. Looking them up raises an error if any is negative or above `limit`."""
    return rows_of(context.arange(limit + 1), counts)


def _ranges(context: Context, shape: Sequence[int], count: int) -> list[Traced]:
    """Return the indices along each of the first `count` axes of a shape, which broadcast to it."""
    return [along(context.arange(shape[axis]), axis, len(shape)) for axis in range(count)]


def grid_of(context: Context, indices: Traced, axis: int) -> list[Traced]:
    """Return the index tuple of the elements that `indices` pick along one axis."""
    key = _ranges(context, indices.shape, indices.ndim)
    return [*key[:axis], indices, *key[axis + 1 :]]


def check_coordinates(x: Traced, indices: Traced, skipped: int = 0) -> None:
    """The last axis of `indices` holds coordinates along the first axes of x, after the skipped ones."""
    check_indices(indices)
    require(
        indices.ndim and indices.shape[-1] <= x.ndim - skipped,
        f"indices of shape {indices.shape} do not fit shape {x.shape}",
    )


@translates("Gather")
def _gather(_: Context, x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    check_indices(indices)
    is_known_integer = indices.ndim == 0 and known_array(indices) is not None
    return np.take(x, int(indices) if is_known_integer else indices, axis)


@translates("GatherElements")
def _gather_elements(context: Context, x: Traced, indices: Traced, *, axis: int = 0) -> Traced:
    check_indices(indices)
    require(indices.ndim == x.ndim, f"indices of shape {indices.shape} do not fit shape {x.shape}")
    if not indices.size:
        return np.empty(indices.shape, x.dtype)
    return x[tuple(grid_of(context, indices, normalize_axis_index(axis, x.ndim)))]


@translates("GatherND")
def _gather_nd(context: Context, x: Traced, indices: Traced, *, batch_dims: int = 0) -> Traced:
    require(
        0 <= batch_dims < max(min(x.ndim, indices.ndim), 1)
        and x.shape[:batch_dims] == indices.shape[:batch_dims],
        f"shapes {x.shape} and {indices.shape} do not share {batch_dims} axes",
    )
    check_coordinates(x, indices, batch_dims)
    key = _ranges(context, indices.shape[:-1], batch_dims) + [
        indices[..., axis] for axis in range(indices.shape[-1])
    ]
    shape = indices.shape[:-1] + x.shape[len(key) :]
    return np.broadcast_to(x[tuple(key)], shape)


@translates("ReverseSequence", batch_axis=(0, 1), time_axis=(0, 1))
def _reverse_sequence(
    context: Context, x: Traced, lengths: Traced, *, batch_axis: int = 1, time_axis: int = 0
) -> Traced:
    require(
        batch_axis != time_axis and x.ndim > 1 and lengths.shape == (x.shape[batch_axis],),
        f"lengths of shape {lengths.shape} do not fit axis {batch_axis} of {x.shape}",
    )
    x = x.swapaxes(0, time_axis)
    (times, items), lengths = _ranges(context, x.shape[:2], 2), up_to(context, lengths, x.shape[0])
    return x[np.where(times < lengths, lengths - 1 - times, times), items].swapaxes(0, time_axis)


@translates("GroupedMatMul")
def _grouped_matmul(
    _: Context, x: Traced, weights: Traced, groups: Traced, bias: Traced | None = None, *, transB: int = 0
) -> Traced:
    check_indices(groups)
    weights = weights.mT if transB else weights
    require(
        (x.ndim, weights.ndim, groups.ndim) == (2, 3, 2) and x.shape == (groups.shape[0], weights.shape[1]),
        f"shape {x.shape} does not fit weights of {weights.shape} and indices of {groups.shape}",
    )
    product = apply(GROUPED_PRODUCT, x, weights, groups)
    return product if bias is None else product + bias[groups]
