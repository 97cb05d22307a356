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
    """A convolution that prepares its filters once. The options are those of :func:`conv2d`.

    It keeps a copy of the weights, which get no gradient, may be called from several threads at once,
    and pickles in a form that does not depend on the CPU. With its filters it holds under five times the
    weights' size in float32, or 384 KiB if that is more.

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
        """Convolve `x`. `residual`, which has the result's shape, is added before the activation."""
        result = self._convolve(x, residual) if out is None else self._convolve(x, residual, out=out)
        if self._drops != self._filters.drops:
            self._forget_calls()
        return result

    def __getstate__(self) -> dict[str, Any]:
        return {"weight": self._filters.whole(), "bias": self._filters.bias, **self._arguments._asdict()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PreparedConv2d.__init__(self, **state)
