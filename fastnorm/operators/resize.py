"""Resize. `nhwc` says whether the shapes have the channels last."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, float_type
from fastnorm.arrays.region import placeholder
from fastnorm.jobs.images import caller_axes, image, kernel_axes
from fastnorm.jobs.queue import NOW, Array, Epilogue, Queue
from fastnorm.jobs.resize import Stretch, resize_gradient, sources, stretched
from fastnorm.operators.base import Hlo, Operator
from fastnorm.operators.elementwise import widened


def _lower_resize(result: np.ndarray, x: Hlo, axes: Sequence[Stretch], nhwc: bool) -> Hlo:
    tables = [sources(one, COMPUTE_TYPES[result.dtype]) for one in axes]
    if all(
        np.array_equal(table.before, np.arange(one.length)) and not np.any(table.fraction)
        for one, table in zip(axes, tables)
    ):
        # As in the kernel, an infinity or a NaN then stays in its own pixel.
        return x.astype(result.dtype)
    x = widened(kernel_axes(x, nhwc))
    for axis in (3, 2):
        before, after, fraction = tables[axis - 2]
        if fraction is None:
            x = np.take(x, before, axis)
        else:
            weight = fraction if axis == 3 else fraction[:, None]
            x = np.take(x, before, axis) * (1 - weight) + np.take(x, after, axis) * weight
    return caller_axes(x, nhwc).astype(result.dtype)


def _resize_job(
    queue: Queue,
    x: Array,
    axes: Sequence[Stretch],
    nhwc: bool,
    out: Array = None,
    epilogue: Epilogue | None = None,
) -> Array:
    return stretched(queue, image(queue, "resize", x, nhwc), axes, out, epilogue)


def _infer(x: np.ndarray, axes: Sequence[Stretch], nhwc: bool) -> np.ndarray:
    sizes = [axis.size for axis in axes]
    shape = (x.shape[0], *sizes, x.shape[-1]) if nhwc else (*x.shape[:2], *sizes)
    return placeholder(shape, float_type(x.dtype))


RESIZE = Operator(
    "resize",
    partial(_resize_job, NOW),
    _infer,
    lambda grad, _, x, axes, nhwc: (resize_gradient(image(NOW, "resize", grad, nhwc), axes),),
    _lower_resize,
    job=_resize_job,
    takes_epilogue=True,
    strided=True,
)
