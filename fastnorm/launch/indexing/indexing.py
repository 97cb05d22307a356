"""Ranking, scattering, sampling and rotating. Callers check shapes. Most results must be in C order."""

from collections.abc import Sequence

from fastnorm.arrays.arguments import FLOAT32, FLOAT64
from fastnorm.arrays.region import broadcast_to
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copied, copy, deliver, dense
from fastnorm.launch.elementwise.terms import INT64


def _has_dense_rows(x: Array) -> bool:
    return x.strides[-1] == x.itemsize or x.shape[-1] == 1


def _with_dense_rows(queue: Queue, x: Array) -> Array:
    return x if _has_dense_rows(x) else copied(queue, x, x.dtype)


def top(queue: Queue, x: Array, count: int, largest: bool, out: Sequence[Array]) -> object:
    """The best of each row of a matrix, in order, and their places."""
    if x.dtype != FLOAT32 or x.shape[1] >= 1 << 32:
        return NotImplemented
    queue.launch(kernels.indexing[FLOAT32].top, (*out, _with_dense_rows(queue, x)), (largest,))
    return None


def suppress(queue: Queue, *inputs: Array | None, most: int, centred: bool, out: Sequence[Array]) -> None:
    """From boxes, scores and two thresholds to the places kept for each image and class, and their counts."""
    queue.launch(kernels.indexing[FLOAT32].suppress, (*out, *inputs), (centred,))


def scatter(
    queue: Queue, x: Array, places: Array, updates: Array, reduction: str, wraps: bool, out: Array
) -> object:
    """Along the second of three axes. `out` may have any strides, and may be `x`."""
    if reduction != "none" and x.dtype not in (FLOAT32, FLOAT64):
        return NotImplemented
    if out is not x:
        copy(queue, out, x)
    module = kernels.indexing[FLOAT64 if x.itemsize == 8 else FLOAT32]
    arrays = out, broadcast_to(places, updates.shape), updates
    queue.launch(module.scatter, arrays, (module.COMBINATIONS[reduction], wraps))
    return None


def sample(
    queue: Queue,
    x: Array,
    places: Array,
    out: Array,
    mode: str = "linear",
    padding: str = "zeros",
    aligned: bool = False,
    in_pixels: bool = False,
) -> None:
    """Images have their channels last, after at most four axes of pixels. Places go by image and point."""
    module = kernels.indexing[x.dtype]
    numbers = module.MODES[mode], module.PADDINGS[padding], aligned, in_pixels
    queue.launch(module.sample, (out, _with_dense_rows(queue, x), places), numbers)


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
    arrays = (
        out,
        _with_dense_rows(queue, x),
        dense(queue, boxes, x.dtype, (0, 1)),
        dense(queue, images, INT64, (0,)),
    )
    queue.launch(kernels.indexing[x.dtype].align_regions, arrays, (samples, half_pixel, largest), (scale,))


def rotate(
    queue: Queue, x: Array, cos: Array, sin: Array, interleaved: bool, out: Array, scale: float = 1.0
) -> None:
    """All have four axes, and the angles broadcast over the first three. `out` may have any strides.

    Halves may have an angle for each feature, not each pair, and then also a `scale`.
    """
    result = out if _has_dense_rows(out) else queue.empty(out.shape, out.dtype, None)
    angles = (broadcast_to(_with_dense_rows(queue, one), (*x.shape[:3], one.shape[3])) for one in (cos, sin))
    queue.launch(
        kernels.indexing[x.dtype].rotate,
        (result, _with_dense_rows(queue, x), *angles),
        (interleaved,),
        (scale,),
    )
    deliver(queue, result, out)
