"""Reading images at coordinates that the data gives. Only plans have it."""

import itertools
import math

import numpy as np

from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.indexing import indexing
from fastnorm.operators.base import Layout, Operator, Traced, applier, like, only_in_plans
from fastnorm.operators.options import RoiAlignOptions, RoiPoolOptions, SampleOptions


def _sample_job(options: SampleOptions, queue: Queue, x: Array, points: Array, out: Array) -> None:
    indexing.sample(queue, x, points, out, *options)


SAMPLE = Operator[SampleOptions](
    "sample",
    only_in_plans,
    lambda _, x, places: like(x, shape=(*places.shape[:2], x.shape[-1])),
    job=_sample_job,
    inputs=("x", "places"),
    layout=Layout.C_ORDER,
)


def sampled(images: Traced, grid: Traced, mode: str, padding: str, aligned: bool) -> Traced:
    """Computes PyTorch's ``grid_sample`` of `images` that have their channels last."""
    batch, *plane, rank = grid.shape
    points = grid.astype(images.dtype, copy=False).reshape(batch, math.prod(plane), rank)[..., ::-1]
    found = applier(images)._apply(SAMPLE, [images, points], SampleOptions(mode, padding, aligned))
    return np.moveaxis(found.reshape(batch, *plane, images.shape[-1]), -1, 1)


def _align_job(
    options: RoiAlignOptions, queue: Queue, x: Array, boxes: Array, images: Array, out: Array
) -> None:
    indexing.align_regions(queue, x, boxes, images, *options, out)


ROI_ALIGN = Operator[RoiAlignOptions](
    "roi_align",
    only_in_plans,
    lambda options, x, boxes, images: like(x, shape=(boxes.shape[0], *options.bins, x.shape[3])),
    job=_align_job,
    inputs=("x", "boxes", "images"),
    layout=Layout.C_ORDER,
)


def _pool_regions(options: RoiPoolOptions, x: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    bins, scale = options

    def spans(first: float, last: float, count: int) -> list[slice]:
        edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / count)
        ends = np.clip(np.array([np.floor(edges[:-1]), np.ceil(edges[1:])]) + first, 0, 2.0**62)
        return list(map(slice, *ends.astype(np.int64)))

    result = np.zeros((len(boxes), x.shape[1], *bins), x.dtype)
    corners = np.nan_to_num(np.trunc(boxes[:, 1:] * scale + np.copysign(0.5, boxes[:, 1:])))
    for out, image, (left, top, right, bottom) in zip(result, boxes[:, 0].astype(np.int64), corners):
        if not 0 <= image < len(x):
            raise IndexError(f"index {image} is out of range")
        for (row, rows), (column, columns) in itertools.product(
            enumerate(spans(top, bottom, bins[0])), enumerate(spans(left, right, bins[1]))
        ):
            if (part := x[image, :, rows, columns]).size:
                out[:, row, column] = part.max((1, 2))
    return result


ROI_POOL = Operator[RoiPoolOptions](
    "roi_pool",
    _pool_regions,
    lambda options, x, boxes: like(x, shape=(boxes.shape[0], x.shape[1], *options.bins)),
    inputs=("x", "boxes"),
)
