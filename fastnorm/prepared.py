"""A convolution that keeps its prepared filters."""

from __future__ import annotations

import copy
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, Pair
from fastnorm.functional.convolving import ConvArguments, conv_options
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.own_filters import OwnFilters
from fastnorm.operand.calls import as_input, call
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators.convolutions import CONV
from fastnorm.replay import cached
from fastnorm.replay.recording import is_recording
from fastnorm.tensor.tensor import Tensor


def _reads_weight(value: object) -> bool:
    """Whether a graph or a tape will want the weights themselves."""
    return isinstance(value, Operand) and (not isinstance(value, Tensor) or value.requires_grad)


def _convolve(
    convolver: Convolver,
    filters: OwnFilters,
    x: Input[Array],
    residual: Input[Array] | None,
    *,
    out: Array | np.ndarray | None = None,
) -> Array:
    if is_recording():
        # Filters that were packed now would be stand-ins, which must not stay in the real cache.
        convolver = copy.copy(convolver)
        convolver.filters = filters.frozen()
    name = convolver.function
    weight = filters.whole() if any(map(_reads_weight, (x, residual, out))) else filters.weight
    added = None if residual is None else as_input(name, "residual", residual)
    inputs = as_input(name, "x", x), weight, filters.bias, added
    return call(CONV, inputs, conv_options(convolver), out, convolver)


class PreparedConv2d:
    """A :func:`conv2d` that prepares its filters once, and is then called on batches of images.

    It keeps a copy of the weights, which get no gradient. It may be called from several threads at once,
    and its pickles do not depend on the CPU. :doc:`threads` says how much memory it holds.

    Parameters
    ----------
    weight : array_like
        The filters, of shape (out_channels, channels / groups, rows, columns).
    bias : array_like, optional
        One value for each output channel.
    stride, dilation : int or sequence of int
        The steps between windows and between a filter's taps; see :ref:`windows`.
    padding : int, sequence of int, "same" or "valid"
        The zeros that are added on each side; see :ref:`windows`.
    groups : int
        The number of groups of channels that are convolved separately.
    algorithm : {"auto", "winograd", "direct"}
        How the sums are computed; see :ref:`algorithm`.
    precision : {"default", "high", "fast", "int8"}
        How much accuracy may be traded for speed; see :doc:`precision`.
    channel_axis : {1, -1}
        The axis that holds the channels; see :ref:`layout`.
    activation : str, optional
        The activation that is applied to the result; see :ref:`activation`.
    negative_slope : float
        The slope of ``"leaky_relu"`` below zero.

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
        precision: str = "default",
        channel_axis: int = 1,
        activation: str | None = None,
        negative_slope: float = NEGATIVE_SLOPE,
    ) -> None:
        self._arguments = ConvArguments(
            stride, padding, dilation, groups, algorithm, precision, channel_axis, activation, negative_slope
        )
        arrays = (np.asarray(x.detach()) if isinstance(x, Operand) else x for x in (weight, bias))
        self._convolver = convolver = self._arguments.convolver("PreparedConv2d", 2, *arrays)
        given = convolver.filters
        convolver.filters = self._filters = OwnFilters(
            np.asarray(given.weight), None if given.bias is None else np.asarray(given.bias)
        )
        self._forget_calls()

    def _forget_calls(self) -> None:
        """A recorded call holds the filters that it read."""
        self._drops = self._filters.drops
        self._convolve = cached(partial(_convolve, self._convolver, self._filters))

    def __call__(
        self, x: Input[Array], *, residual: Input[Array] | None = None, out: Array | np.ndarray | None = None
    ) -> Array:
        """Convolve a batch of images.

        Parameters
        ----------
        x : array_like
            The images, of shape (batch, channels, height, width).
        residual : array_like, optional
            What is added to the result before the activation. It has the result's shape.
        out : ndarray or Tensor, optional
            Where to write the result; see :ref:`out`.

        Returns
        -------
        ndarray or Tensor
            The new images, with `out_channels` channels. :ref:`windows` gives their size.

        Examples
        --------
        >>> conv = fn.PreparedConv2d([[[[2]]]], activation="relu")
        >>> x = np.float32([[[[-1, 1]]]])
        >>> conv(x, residual=x)
        array([[[[0., 3.]]]], dtype=float32)
        """
        result = self._convolve(x, residual) if out is None else self._convolve(x, residual, out=out)
        if self._drops != self._filters.drops:
            self._forget_calls()
        return result

    def __getstate__(self) -> dict[str, object]:
        return {"weight": self._filters.whole(), "bias": self._filters.bias, **self._arguments._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PreparedConv2d.__init__(self, **state)
