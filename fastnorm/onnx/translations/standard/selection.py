"""These operators pick elements by their values."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.lengths import LONGEST, same
from fastnorm.graph.translating import as_tracer, require
from fastnorm.onnx.translations.standard.arithmetic import along_one_axis
from fastnorm.onnx.translations.table import Context, Then, along, known_array, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.options import FoundOptions, SuppressOptions, UniqueOptions
from fastnorm.operators.ranking import top_k
from fastnorm.operators.selection import LIST_KEPT, NONZERO, SUPPRESS, UNIQUE


@translates("TopK")
def _top_k(
    _: Context, x: Traced, k: Traced, *, axis: int = -1, largest: int = 1, sorted: int = 1
) -> tuple[Traced, ...]:
    count, length = k.item(), x.shape[normalize_axis_index(axis, x.ndim)]
    require(0 <= count <= length, f"k must be from 0 to {length}, not {count}")
    return top_k(x, count, axis, bool(largest))


@translates("Hardmax")
@along_one_axis
def _hardmax(context: Context, x: Traced, axis: int) -> Traced:
    if not x.size:
        return x
    return along(context.arange(x.shape[axis]), axis % x.ndim, x.ndim) == x.argmax(axis, keepdims=True)


@translates("NonZero", keeps_type=False)
def _non_zero(_: Context, x: Traced) -> Traced:
    mask = x.astype(bool, copy=False)
    return apply(NONZERO, mask, options=FoundOptions(mask.sum().item()))


@translates("Compress")
def _compress(context: Context, x: Traced, condition: Traced, *, axis: int | None = None) -> Traced:
    require(condition.ndim == 1, f"the condition must have one axis, not shape {condition.shape}")
    length = x.size if axis is None else x.shape[normalize_axis_index(axis, x.ndim)]
    return np.take(x, _non_zero(context, condition[:length])[0], axis)


@translates("Unique")
def _unique(_: Context, x: Traced, *, axis: int | None = None, sorted: int = 1) -> Then:
    rows = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))

    def trimmed(_: Context, x: Traced, firsts: Traced, inverse: Traced, counts: Traced) -> tuple[Traced, ...]:
        count = (counts > 0).sum().item()
        return np.take(x, firsts[:count], axis), firsts[:count], inverse, counts[:count]

    return Then(trimmed, (as_tracer(x), *apply(UNIQUE, rows, options=UniqueOptions(bool(sorted)))))


def _list_kept(_: Context, indices: Traced, counts: Traced) -> Traced:
    return apply(LIST_KEPT, indices, counts, options=FoundOptions(counts.sum().item()))


@translates("NonMaxSuppression", keeps_type=False, center_point_box=(0, 1))
def _non_max_suppression(
    context: Context,
    boxes: Traced,
    scores: Traced,
    limit: Traced | None = None,
    iou_threshold: Traced | None = None,
    score_threshold: Traced | None = None,
    *,
    center_point_box: int = 0,
) -> Traced | Then:
    require(
        scores.ndim == 3 == boxes.ndim and all(map(same, boxes.shape, (scores.shape[0], scores.shape[2], 4))),
        f"boxes of shape {boxes.shape} do not fit scores of {scores.shape}",
    )
    require(scores.shape[2] <= LONGEST, f"more than {LONGEST} boxes are not supported")
    require(limit is None or limit.dtype.kind in "iu", "max_output_boxes_per_class must be an integer")
    max_boxes = 0 if limit is None else min(scores.shape[2], limit.item())
    if max_boxes <= 0 or not scores.size:
        return np.empty((0, 3), np.int64)
    iou_threshold = context.number(0) if iou_threshold is None else iou_threshold.reshape(())
    require(
        known_array(iou_threshold) is None or 0 <= iou_threshold.item() <= 1,
        "iou_threshold must be from 0 to 1",
    )
    given = boxes, scores, iou_threshold, None if score_threshold is None else score_threshold.reshape(())
    inputs = tuple(None if tensor is None else tensor.astype(np.float32, copy=False) for tensor in given)
    return Then(
        _list_kept, apply(SUPPRESS, *inputs, options=SuppressOptions(max_boxes, bool(center_point_box)))
    )
