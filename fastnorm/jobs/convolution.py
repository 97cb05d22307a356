"""Two-dimensional convolution."""

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import Pair
from fastnorm.jobs.convolver import Convolver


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
    channel_axis: int = 1,
    activation: str | None = None,
    negative_slope: float = 0.01,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """Convolve a batch of images, as PyTorch's ``conv2d`` does.

    Each call prepares the filters again; :class:`PreparedConv2d` does so once.

    Parameters
    ----------
    weight
        Of shape (out, in / groups, height, width), whatever `channel_axis` is.
    padding
        Zeros on each side: a number, a pair, ``"same"`` or ``"valid"``.
    algorithm
        ``"winograd"`` needs 3x3 filters, stride, dilation and groups of 1, and input that is not
        float64. It spreads a NaN or an infinity over a tile of up to 6x6 outputs; ``"direct"`` does
        not. ``"auto"`` takes the faster.

    Examples
    --------
    >>> fn.conv2d(np.ones((1, 1, 2, 3), np.float32), np.ones((1, 1, 3, 3)), padding=1)
    array([[[[4., 6., 4.],
             [4., 6., 4.]]]], dtype=float32)
    """
    convolver = Convolver.checked(
        "conv2d",
        weight,
        bias,
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        algorithm=algorithm,
        channel_axis=channel_axis,
        activation=activation,
        negative_slope=negative_slope,
    )
    return convolver(x, None, out)
