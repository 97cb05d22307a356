"""Resize of one to three axes by any filter, and its gradient; see separable.pxd."""

from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, FLOAT32, FLOAT64
from fastnorm.arrays.lengths import nominal
from fastnorm.executor import kernels
from fastnorm.executor.queue import NOW, Array, Queue
from fastnorm.executor.signatures.resize import ChannelLayout, SeparableCall, TapsCall
from fastnorm.launch.elementwise.copies import copied, copy
from fastnorm.launch.images import fits, image_order
from fastnorm.launch.resize.axes import Filter, ResizeAxis

# Up to so many channels, or so many samples from a pixel to the next, each lane takes a row of its own.
_MOST_FEW_CHANNELS = 4
# An axis that shrinks more is summed in float64.
_MOST_FLOAT32_SHRINKAGE = 1024
# With more, the tiles of a transposed image would be nearly as large as a copy of it.
_MOST_TILED_SHRINKAGE = 64
_ONE_SLICE = ResizeAxis(1, 1).rule()


def tap_table(axis: ResizeAxis, kind: Filter, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel's inputs and weights, by output and tap. A short window repeats its last input."""
    firsts, counts = np.empty((2, axis.size), np.intp)
    call = TapsCall(firsts=firsts, counts=counts, weights=None, axis=axis.rule(), filter=kind)
    NOW.launch(kernels.resampling[dtype].taps, call)
    weights = np.zeros((axis.size, counts.max()), dtype)
    NOW.launch(kernels.resampling[dtype].taps, call._replace(weights=weights))
    return firsts[:, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1), weights


def _is_readable(x: Array, layout: ChannelLayout) -> bool:
    if layout == ChannelLayout.MANY_INTERLEAVED:
        # What lies between the pixels may be summed with them.
        pixel = x.shape[1] * x.itemsize
        return fits(x, x.dtype, False) and (
            x.strides[-1] == pixel or pixel < x.strides[-1] <= _MOST_FEW_CHANNELS * pixel
        )
    channels = 1 if layout == ChannelLayout.PLANAR else x.shape[1]
    extent = (channels - 1) * abs(x.strides[1]) + x.itemsize if channels > 1 else x.itemsize
    # Only integers are read backwards.
    step = abs(x.strides[-1]) if x.dtype.kind == "u" else x.strides[-1]
    is_broadcast = channels > 1 and x.strides[1] == 0
    return x.flags.aligned and not is_broadcast and extent <= step <= _MOST_FEW_CHANNELS * x.itemsize


def _is_transposed(x: Array, layout: ChannelLayout, axes: Sequence[ResizeAxis]) -> bool:
    """Whether the pixels of each column adjoin, so that the kernel can put tiles of it upright."""
    if x.ndim != 4 or layout == ChannelLayout.MANY_INTERLEAVED or not x.flags.aligned:
        return False
    channels = 1 if layout == ChannelLayout.PLANAR else x.shape[1]
    return (
        abs(x.strides[2]) == channels * x.itemsize
        and (channels == 1 or abs(x.strides[1]) == x.itemsize)
        and not _shrinks_beyond(axes, _MOST_TILED_SHRINKAGE)
    )


def _shrinks_beyond(axes: Sequence[ResizeAxis], factor: int) -> bool:
    return any(nominal(axis.length) > factor * nominal(axis.size) for axis in axes)


def _as_volume(array: Array, planar: bool) -> Array:
    if array.ndim > 3:
        return array if array.ndim == 5 else array[:, :, None]
    # Signals lie side by side as rows.
    if planar and nominal(array.shape[1]) >= nominal(array.shape[0]):
        return array[:, None, None]
    return array.transpose(1, 0, 2)[None, :, None]


def resample(
    queue: Queue,
    x: Array,
    out: Array,
    planar: bool,
    axes: Sequence[ResizeAxis],
    kind: Filter,
    backward: bool = False,
) -> None:
    """Both arrays have the kernels' axes, and `out` fits. The dtype is a float, uint8 or uint16."""
    if planar:
        layout = ChannelLayout.PLANAR
    elif x.shape[1] <= _MOST_FEW_CHANNELS:
        layout = ChannelLayout.FEW_INTERLEAVED
    else:
        layout = ChannelLayout.MANY_INTERLEAVED
    dtype, order = COMPUTE_TYPES.get(out.dtype, out.dtype), image_order(planar, x.ndim)
    if kind.antialias and dtype == FLOAT32 and _shrinks_beyond(axes, _MOST_FLOAT32_SHRINKAGE):
        dtype = FLOAT64
    module = kernels.resampling[COMPUTE_TYPES.get(dtype, FLOAT32)]

    def takes(array: Array) -> bool:
        return array.dtype == dtype or (module.converts_halves and COMPUTE_TYPES.get(array.dtype) == dtype)

    readable = takes(x) and _is_readable(x, layout)
    transposed = takes(x) and not (readable or backward) and _is_transposed(x, layout, axes)
    if not (readable or transposed):
        x = copied(queue, x, x.dtype if takes(x) else dtype, order)
    # Bytes are written by whole rows.
    has_gaps = (
        dtype.itemsize == 1 and layout == ChannelLayout.FEW_INTERLEAVED and out.strides[-1] != out.shape[1]
    )
    result = out if takes(out) and not has_gaps else queue.empty(out.shape, dtype, order)
    source, target = _as_volume(x, planar), _as_volume(result, planar)
    slices = axes[0].rule() if len(axes) == 3 else _ONE_SLICE
    rows = axes[-2] if len(axes) > 1 else ResizeAxis(source.shape[3], source.shape[3])
    call = SeparableCall(
        source, target, slices, rows.rule(), axes[-1].rule(), kind, layout, transposed, backward
    )
    queue.launch(module.separable, call)
    if result is not out:
        copy(queue, out, result)
