"""Ranking, scattering, sampling and rotating. Callers check shapes. Most results must be in C order."""

from collections.abc import Sequence

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.region import broadcast_to
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.indexing import (
    GridSampleCall,
    RoiAlignCall,
    RotaryCall,
    ScatterCall,
    SuppressionCall,
    TopKCall,
)
from fastnorm.launch.elementwise.copies import copy, deliver, dense, has_dense_rows, with_dense_rows
from fastnorm.launch.elementwise.terms import INT64


def top(queue: Queue, x: Array, count: int, largest: bool, out: Sequence[Array]) -> object:
    """Writes the best values of each row of a matrix, in order, and their indices."""
    if x.dtype != FLOAT32 or x.shape[1] >= 1 << 32:
        return NotImplemented
    call = TopKCall(values=out[0], indices=out[1], x=with_dense_rows(queue, x), largest=largest)
    queue.launch(kernels.indexing[FLOAT32].top_k, call)
    return None


def suppress(
    queue: Queue,
    boxes: Array,
    scores: Array,
    iou_threshold: Array,
    score_threshold: Array | None,
    most: int,
    centred: bool,
    out: Sequence[Array],
) -> None:
    """Writes the indices of the boxes that are kept for each image and class, and their counts."""
    call = SuppressionCall(
        selected=out[0],
        counts=out[1],
        boxes=boxes,
        scores=scores,
        iou_threshold=iou_threshold,
        score_threshold=score_threshold,
        centred=centred,
    )
    queue.launch(kernels.indexing[FLOAT32].suppress, call)


def scatter(
    queue: Queue, x: Array, indices: Array, updates: Array, reduction: str, wraps: bool, out: Array
) -> object:
    """Scatters along the second of three axes. `out` may have any strides, and may be `x`."""
    if reduction != "none" and x.dtype not in (FLOAT32, FLOAT64):
        return NotImplemented
    if out is not x:
        copy(queue, out, x)
    module = kernels.indexing[FLOAT64 if x.itemsize == 8 else FLOAT32]
    call = ScatterCall(
        out=out,
        indices=broadcast_to(indices, updates.shape),
        updates=updates,
        combination=module.COMBINATIONS[reduction],
        wraps=wraps,
    )
    queue.launch(module.scatter, call)
    return None


def sample(
    queue: Queue,
    x: Array,
    grid: Array,
    out: Array,
    mode: str = "linear",
    padding: str = "zeros",
    aligned: bool = False,
    in_pixels: bool = False,
) -> None:
    """Images have their channels last, after at most four spatial axes. The grid goes by image and point."""
    module = kernels.indexing[x.dtype]
    call = GridSampleCall(
        out=out,
        images=with_dense_rows(queue, x),
        grid=grid,
        mode=module.MODES[mode],
        padding=module.PADDINGS[padding],
        align_corners=aligned,
        in_pixels=in_pixels,
    )
    queue.launch(module.grid_sample, call)


def align_regions(
    queue: Queue,
    x: Array,
    boxes: Array,
    images: Array,
    bins: tuple[int, int],
    samples: int,
    half_pixel: bool,
    largest: bool,
    scale: float,
    out: Array,
) -> None:
    call = RoiAlignCall(
        out=out,
        images=with_dense_rows(queue, x),
        boxes=dense(queue, boxes, x.dtype, (0, 1)),
        image_indices=dense(queue, images, INT64, (0,)),
        sampling_ratio=samples,
        half_pixel=half_pixel,
        takes_max=largest,
        spatial_scale=scale,
    )
    queue.launch(kernels.indexing[x.dtype].roi_align, call)


def rotate(
    queue: Queue, x: Array, cos: Array, sin: Array, interleaved: bool, out: Array, scale: float = 1.0
) -> None:
    """All arrays have four axes, and the angles broadcast over the first three.

    `out` may have any strides. Halves may have an angle for each feature, not each pair, and then
    also a `scale`.
    """
    result = out if has_dense_rows(out) else queue.empty(out.shape, out.dtype, None)
    cos, sin = (
        broadcast_to(with_dense_rows(queue, table), (*x.shape[:3], table.shape[3])) for table in (cos, sin)
    )
    call = RotaryCall(
        out=result, x=with_dense_rows(queue, x), cos=cos, sin=sin, interleaved=interleaved, scale=scale
    )
    queue.launch(kernels.indexing[x.dtype].rotate, call)
    deliver(queue, result, out)
