"""Operators that pick elements by their values."""

from collections.abc import Sequence

import numpy as np

from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.indexing import indexing
from fastnorm.operators.base import Layout, Operator, like, only_in_plans
from fastnorm.operators.options import FoundOptions, SuppressOptions, UniqueOptions


def _nonzero(_: FoundOptions, mask: np.ndarray) -> np.ndarray:
    indices = (mask if mask.ndim else mask.reshape(1)).nonzero()
    return indices[0][None] if mask.ndim == 1 else np.array(indices, np.int64)[: mask.ndim]


NONZERO = Operator[FoundOptions](
    "nonzero",
    _nonzero,
    lambda options, mask: like(mask, np.int64, (mask.ndim, options.found)),
    inputs=("mask",),
)


def _distinct(options: UniqueOptions, rows: np.ndarray) -> tuple[np.ndarray, ...]:
    """Returns each distinct row's first index, the inverse indices, and the counts. Zeros pad the ends."""
    _, firsts, inverse, counts = np.unique(
        rows, True, True, True, axis=None if rows.shape[1] == 1 else 0, equal_nan=True
    )
    if not options.sorts:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    room = 0, len(rows) - len(firsts)
    return np.pad(firsts, room), inverse.ravel(), np.pad(counts, room)


UNIQUE = Operator[UniqueOptions](
    "unique", _distinct, lambda _, rows: (like(rows, np.int64, rows.shape[:1]),) * 3, inputs=("rows",)
)


def _infer_kept(
    options: SuppressOptions, boxes: np.ndarray, scores: np.ndarray, *_: object
) -> tuple[np.ndarray, np.ndarray]:
    return like(boxes, np.int32, (*scores.shape[:2], options.most)), like(boxes, np.int64, scores.shape[:2])


def _triples(_: FoundOptions, indices: np.ndarray, counts: np.ndarray) -> np.ndarray:
    images, classes, ranks = (np.arange(counts.max()) < counts[..., None]).nonzero()
    return np.array([images, classes, indices[images, classes, ranks]]).T


def _suppress_job(
    options: SuppressOptions,
    queue: Queue,
    boxes: Array,
    scores: Array,
    overlap: Array,
    lowest: Array | None,
    out: Sequence[Array],
) -> None:
    indexing.suppress(
        queue, boxes, scores, overlap, lowest, most=options.most, centred=options.centred, out=out
    )


# For each image and class, non-maximum suppression gives the indices of the kept boxes, and their count.
SUPPRESS = Operator(
    "suppress",
    only_in_plans,
    _infer_kept,
    job=_suppress_job,
    inputs=("boxes", "scores", "overlap", "lowest"),
    layout=Layout.C_ORDER,
)
# This lists the image, the class and the index of each box that was kept.
LIST_KEPT = Operator[FoundOptions](
    "list_kept",
    _triples,
    lambda options, places, counts: like(counts, shape=(options.found, 3)),
    inputs=("places", "counts"),
)
