"""Operators that pick elements by their values."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.lengths import LONGEST, same
from fastnorm.graph.trace import Tracer
from fastnorm.onnx.translations.standard.arithmetic import along_one_axis
from fastnorm.onnx.translations.table import Context, Then, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.options import FoundOptions, SuppressOptions, UniqueOptions
from fastnorm.operators.ranking import top_k
from fastnorm.operators.selection import LIST_KEPT, NONZERO, SUPPRESS, UNIQUE


@translates("TopK")
def _top_k(_: Context, x: Tracer, k: Tracer, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    count, length = k.item(), x.shape[normalize_axis_index(axis, x.ndim)]
    require(0 <= count <= length, f"k must be from 0 to {length}, not {count}")
    return top_k(x, count, axis, bool(largest))


@translates("Hardmax")
@along_one_axis
def _hardmax(context: Context, x: Tracer, axis: int) -> Any:
    places = (
        context.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - axis % x.ndim)) if x.size else None
    )
    return x if places is None else places == x.argmax(axis, keepdims=True)


@translates("NonZero", keeps_type=False)
def _non_zero(_: Context, x: Tracer) -> Any:
    mask = x.astype(bool, copy=False)
    return apply(NONZERO, mask, options=FoundOptions(mask.sum().item()))


@translates("Compress")
def _compress(context: Context, x: Tracer, condition: Tracer, *, axis: int | None = None) -> Any:
    require(condition.ndim == 1, f"the condition must have one axis, not shape {condition.shape}")
    length = x.size if axis is None else x.shape[normalize_axis_index(axis, x.ndim)]
    return np.take(x, _non_zero(context, condition[:length])[0], axis)


@translates("Unique")
def _unique(_: Context, x: Any, *, axis: int | None = None, sorted: int = 1) -> Any:
    rows = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))

    def trimmed(_: Context, x: Tracer, firsts: Any, inverse: Any, counts: Any) -> Any:
        count = (counts > 0).sum().item()
        return np.take(x, firsts[:count], axis), firsts[:count], inverse, counts[:count]

    return Then(trimmed, (x, *apply(UNIQUE, rows, options=UniqueOptions(bool(sorted)))))


def _list_kept(_: Context, places: Any, counts: Any) -> Any:
    return apply(LIST_KEPT, places, counts, options=FoundOptions(counts.sum().item()))


@translates("NonMaxSuppression", keeps_type=False, center_point_box=(0, 1))
def _non_max_suppression(
    context: Context,
    boxes: Tracer,
    scores: Tracer,
    limit: Tracer | None = None,
    overlap: Tracer | None = None,
    lowest: Tracer | None = None,
    *,
    center_point_box: int = 0,
) -> Any:
    require(
        scores.ndim == 3 == boxes.ndim and all(map(same, boxes.shape, (scores.shape[0], scores.shape[2], 4))),
        f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}",
    )
    require(scores.shape[2] <= LONGEST, f"more than {LONGEST} boxes are not supported")
    require(limit is None or limit.dtype.kind in "iu", "max_output_boxes_per_class must be an integer")
    most = 0 if limit is None else min(scores.shape[2], limit.item())
    if most <= 0 or not scores.size:
        return np.empty((0, 3), np.int64)
    overlap = context.number(0) if overlap is None else overlap.reshape(())
    require(overlap.value.data is None or 0 <= overlap.item() <= 1, "iou_threshold must be from 0 to 1")
    given = boxes, scores, overlap, None if lowest is None else lowest.reshape(())
    inputs = tuple(None if one is None else one.astype(np.float32, copy=False) for one in given)
    return Then(_list_kept, apply(SUPPRESS, *inputs, options=SuppressOptions(most, bool(center_point_box))))
