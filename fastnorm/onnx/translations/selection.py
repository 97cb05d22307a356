"""Operators that pick elements by their values."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.onnx.translations.table import Context, require, translates
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Layout, Operator, like


def _top(x: np.ndarray, count: int, largest: bool) -> tuple[np.ndarray, np.ndarray]:
    """Of equal elements the first comes first, and NaN is the largest."""
    if largest:
        places = x.shape[-1] - 1 - np.argsort(x[..., ::-1], stable=True)[..., ::-1][..., :count]
    else:
        places = np.argsort(x, stable=True)[..., :count]
    return np.take_along_axis(x, places, -1), places


_TOP = Operator(
    "top_k",
    _top,
    lambda x, count, largest: tuple(like(x, one, (*x.shape[:-1], count)) for one in (x.dtype, np.int64)),
    layout=Layout.C_ORDER,
)


@translates("TopK")
def _top_k(_: Context, x: Any, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    count, length = k.item(), x.shape[normalize_axis_index(axis, x.ndim)]
    require(0 <= count <= length, f"k must be from 0 to {length}, not {count}")
    found = apply(_TOP, x.swapaxes(axis, -1), count=count, largest=bool(largest))
    return tuple(one.swapaxes(axis, -1) for one in found)
