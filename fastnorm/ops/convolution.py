"""Two-dimensional convolution, as a function and with prepared filters."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.ops._arguments import Pair
from fastnorm.ops._convolver import Convolver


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


class PreparedConv2d:
    """A convolution that prepares its filters once. The options are those of :func:`conv2d`.

    It keeps a copy of the weights, may be called from several threads at once, and pickles in a
    form that does not depend on the CPU.

    Examples
    --------
    >>> conv = fn.PreparedConv2d(np.ones((8, 4, 3, 3)), padding="same", activation="relu")
    >>> conv(np.zeros((1, 4, 32, 32), np.float32)).shape
    (1, 8, 32, 32)
    """

    def __init__(
        self,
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
    ) -> None:
        self._options: dict[str, Any] = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "algorithm": algorithm,
            "channel_axis": channel_axis,
            "activation": activation,
            "negative_slope": negative_slope,
        }
        self._convolver = convolver = Convolver.checked("PreparedConv2d", weight, bias, **self._options)
        convolver.weight = convolver.weight.copy()
        convolver.bias = None if convolver.bias is None else convolver.bias.copy()

    def __call__(
        self, x: ArrayLike, *, residual: ArrayLike | None = None, out: np.ndarray | None = None
    ) -> np.ndarray:
        """Convolve `x`. `residual`, which has the result's shape, is added before the activation."""
        return self._convolver(x, residual, out)

    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self._convolver.weight, "bias": self._convolver.bias, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PreparedConv2d.__init__(self, **state)
