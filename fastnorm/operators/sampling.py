"""Reading images at places that the data gives. Only plans have it."""

import math
from typing import Any

import numpy as np

from fastnorm.launch.indexing import indexing
from fastnorm.operators.base import Layout, Operator, like

SAMPLE = Operator(
    "sample",
    None,
    lambda x, places, **_: like(x, shape=(*places.shape[:2], x.shape[-1])),
    job=indexing.sample,
    layout=Layout.C_ORDER,
)


def sampled(images: Any, grid: Any, mode: str, padding: str, aligned: bool) -> Any:
    """PyTorch's ``grid_sample``, but `images` have their channels last."""
    batch, *plane, rank = grid.shape
    places = grid.astype(images.dtype, copy=False).reshape(batch, math.prod(plane), rank)[..., ::-1]
    found = images._apply(SAMPLE, [images, places], {"mode": mode, "padding": padding, "aligned": aligned})
    return np.moveaxis(found.reshape(batch, *plane, images.shape[-1]), -1, 1)
