"""A convolution that keeps its prepared filters."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import NEGATIVE_SLOPE, Pair
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.filters import Filters
from fastnorm.operand.calls import apply_call, conv_options, operands
from fastnorm.operand.dispatch import leader
from fastnorm.operand.hints import Array, Input
from fastnorm.operand.syntax import Operand
from fastnorm.operators.convolutions import CONV


class PreparedConv2d:
    """A convolution that prepares its filters once. The options are those of :func:`conv2d`.

    It keeps a copy of the weights, which get no gradient, may be called from several threads at once,
    and pickles in a form that does not depend on the CPU.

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
        self._options: dict[str, Any] = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
            "algorithm": algorithm,
            "precision": precision,
            "channel_axis": channel_axis,
            "activation": activation,
            "negative_slope": negative_slope,
        }
        weight, bias = (one.detach() if isinstance(one, Operand) else one for one in (weight, bias))  # type: ignore[assignment]
        self._convolver = convolver = Convolver.checked("PreparedConv2d", weight, bias, **self._options)
        given = convolver.filters
        convolver.filters = Filters(
            given.weight.copy(), None if given.bias is None else given.bias.copy(), is_reused=True
        )

    def __call__(
        self, x: Input[Array], *, residual: Input[Array] | None = None, out: Array | np.ndarray | None = None
    ) -> Array:
        """Convolve `x`. `residual`, which has the result's shape, is added before the activation."""
        convolver, operand = self._convolver, leader((x, residual, out))
        if operand is None:
            return convolver(x, residual, out)  # type: ignore[arg-type, return-value]
        named = {"x": x, "residual": residual}
        if out is None and (result := operand._call(convolver, named)) is not NotImplemented:
            return result
        x, residual = operands("PreparedConv2d", named, ("x", "residual"), ("residual",))
        filters = convolver.filters
        inputs = x, filters.weight, filters.bias, residual
        return apply_call(operand, CONV, inputs, conv_options(convolver), out, filters)

    def __getstate__(self) -> dict[str, Any]:
        filters = self._convolver.filters
        return {"weight": filters.weight, "bias": filters.bias, **self._options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        PreparedConv2d.__init__(self, **state)
