"""Operators that pick elements by their values."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.arrays.lengths import LONGEST, same
from fastnorm.graph.trace import Tracer
from fastnorm.launch.indexing import indexing
from fastnorm.onnx.translations.standard.arithmetic import along_one_axis
from fastnorm.onnx.translations.table import Context, Then, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Layout, Operator, like
from fastnorm.operators.ranking import top_k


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


def _nonzero(mask: np.ndarray, count: int) -> np.ndarray:
    places = np.nonzero(np.atleast_1d(mask))
    return places[0][None] if mask.ndim == 1 else np.array(places, np.int64)[: mask.ndim]


_NONZERO = Operator("nonzero", _nonzero, lambda mask, count: like(mask, np.int64, (mask.ndim, count)))


@translates("NonZero", keeps_type=False)
def _non_zero(_: Context, x: Tracer) -> Any:
    mask = x.astype(bool, copy=False)
    return apply(_NONZERO, mask, count=mask.sum().item())


@translates("Compress")
def _compress(context: Context, x: Tracer, condition: Tracer, *, axis: int | None = None) -> Any:
    require(condition.ndim == 1, f"the condition must have one axis, not shape {condition.shape}")
    length = x.size if axis is None else x.shape[normalize_axis_index(axis, x.ndim)]
    return np.take(x, _non_zero(context, condition[:length])[0], axis)


def _distinct(rows: np.ndarray, sorts: bool) -> tuple[np.ndarray, ...]:
    """For each distinct row its first place and its count, then zeros; and for each row, which it is."""
    _, firsts, inverse, counts = np.unique(
        rows, True, True, True, axis=None if rows.shape[1] == 1 else 0, equal_nan=True
    )
    if not sorts:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    room = 0, len(rows) - len(firsts)
    return np.pad(firsts, room), inverse.ravel(), np.pad(counts, room)


_DISTINCT = Operator("unique", _distinct, lambda rows, sorts: (like(rows, np.int64, rows.shape[:1]),) * 3)


@translates("Unique")
def _unique(_: Context, x: Any, *, axis: int | None = None, sorted: int = 1) -> Any:
    rows = x.ravel() if axis is None else np.moveaxis(x, axis, 0)
    rows = rows.reshape(rows.shape[0], math.prod(rows.shape[1:]))

    def trimmed(_: Context, x: Tracer, firsts: Any, inverse: Any, counts: Any) -> Any:
        count = (counts > 0).sum().item()
        return np.take(x, firsts[:count], axis), firsts[:count], inverse, counts[:count]

    return Then(trimmed, (x, *apply(_DISTINCT, rows, sorts=bool(sorted))))


def _infer_kept(boxes: Any, scores: Any, *_: object, most: int, centred: bool) -> tuple[Any, Any]:
    return like(boxes, np.int32, (*scores.shape[:2], most)), like(boxes, np.int64, scores.shape[:2])


def _triples(places: np.ndarray, counts: np.ndarray, total: int) -> np.ndarray:
    images, classes, ranks = (np.arange(counts.max()) < counts[..., None]).nonzero()
    return np.array([images, classes, places[images, classes, ranks]]).T


_SUPPRESS = Operator("suppress", None, _infer_kept, job=indexing.suppress, layout=Layout.C_ORDER)
_TRIPLES = Operator("list_kept", _triples, lambda _, counts, total: like(counts, shape=(total, 3)))


def _list_kept(_: Context, places: Any, counts: Any) -> Any:
    return apply(_TRIPLES, places, counts, total=counts.sum().item())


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
    return Then(_list_kept, apply(_SUPPRESS, *inputs, most=most, centred=bool(center_point_box)))
