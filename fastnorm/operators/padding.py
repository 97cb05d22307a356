"""Padding by free lengths. A concatenation has no part that may be empty, so it would take a guard."""

import numpy as np

from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import Array, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.operators.base import Operator, like
from fastnorm.operators.options import PadOptions


def _infer(options: PadOptions, x: np.ndarray, _: np.ndarray) -> np.ndarray:
    return placeholder(
        [length + sum(pair) for length, pair in zip(x.shape, options.widths, strict=True)], x.dtype
    )


def _job(options: PadOptions, queue: Queue, x: Array, fill: Array, out: Array) -> None:
    widths = options.widths
    for axis, (before, after) in enumerate(widths):
        # No Job may be empty, so each margin reaches one element into x's place.
        for width, margin in ((before, slice(before + 1)), (after, slice(before + x.shape[axis] - 1, None))):
            if width != 0:
                copy(queue, out[(*[slice(None)] * axis, margin)], fill)
    copy(queue, out[tuple(slice(before, before + length) for length, (before, _) in zip(x.shape, widths))], x)


# The margins get the scalar `fill`.
PAD = Operator[PadOptions](
    "pad",
    lambda options, x, fill: np.pad(x, options.widths, constant_values=fill),
    _infer,
    job=_job,
    inputs=("x", "fill"),
    moves=True,
    strided=True,
)


def _order_as_pad(_: None, padded: np.ndarray, original: np.ndarray) -> np.ndarray:
    return padded.copy("F" if original.flags.fnc else "C")


# This copies into the memory order of np.pad's result, on which the bits of a later sum depend.
ORDER_AS_PAD = Operator[None](
    "copy",
    _order_as_pad,
    lambda _, padded, original: like(padded),
    lower=lambda _, result, padded, original: padded,
    inputs=("padded", "original"),
)
