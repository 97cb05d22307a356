"""Max pooling of int8 and uint8 images."""

from collections.abc import Sequence

from fastnorm.arrays.arguments import FLOAT32
from fastnorm.executor import kernels
from fastnorm.executor.queue import Array, Queue
from fastnorm.executor.signatures.base import Window
from fastnorm.executor.signatures.pools import BytePoolCall, PoolAxis
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.launch.images import caller_axes, fitted, room_for


def max_pool_bytes(queue: Queue, x: Array, axes: Sequence[PoolAxis], out: Array) -> None:
    """Both arrays have the axes (batch, channel, row, pixel), and at least 16 channels."""
    result = room_for(queue, out, x.dtype, False)
    rows, columns = (Window(axis.size, axis.stride, 1, axis.padding) for axis in axes)
    source = caller_axes(fitted(queue, x, x.dtype, False), True)
    call = BytePoolCall(x=source, out=caller_axes(result, True), rows=rows, columns=columns)
    queue.launch(kernels.norms_and_images[FLOAT32].byte_max_pool, call)
    deliver(queue, result, out)
