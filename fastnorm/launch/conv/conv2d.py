"""Two-dimensional convolution."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import Pair
from fastnorm.launch.conv.convolver import Convolver


def conv2d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    stride: int | Pair = 1,
    padding: int | Pair | str = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    algorithm: str = "auto",
    precision: str = "default",
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    convolver = Convolver.checked(
        "conv2d",
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        algorithm=algorithm,
        precision=precision,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
    )
    return convolver(x, None, out)
