"""What the convolutions of every rank share, transposed or not."""

from typing import Any, NamedTuple

import numpy as np

from fastnorm.arrays.arguments import ACTIVATIONS, Shape, Sizes, window_values
from fastnorm.functional.inputs import call_on_signals
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.images import kernel_shape
from fastnorm.operand.calls import array_of, as_input, call
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.options import ConvOptions


class ConvArguments(NamedTuple):
    """The options of a public function, before they are checked."""

    stride: Sizes
    padding: Sizes | str
    dilation: Sizes
    groups: int
    algorithm: str
    precision: str
    channel_axis: int
    activation: str | None
    negative_slope: float

    def convolver(
        self, function: str, rank: int, weight: object, bias: object, *, output_padding: Sizes | None = None
    ) -> Convolver:
        return Convolver.checked(
            function,
            array_of(weight),
            array_of(bias),
            rank=rank,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            algorithm=self.algorithm,
            precision=self.precision,
            channel_axis=self.channel_axis,
            activation=self.activation,
            negative_slope=self.negative_slope,
            output_padding=output_padding,
        )


def conv_options(convolver: Convolver, plane: Shape = ()) -> ConvOptions:
    (kind, slope), precision = convolver.activation, convolver.effective_precision()
    return ConvOptions(
        convolver.geometry, convolver.nhwc, convolver.algorithm, precision, ACTIVATIONS[kind], slope, plane
    )


def apply_convolver(
    convolver: Convolver,
    rank: int,
    transposes: bool,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    out: Operand | np.ndarray | None = None,
) -> Any:
    """The convolver was made from the arrays of `weight` and `bias`."""
    shape = kernel_shape(convolver.function, x.shape, convolver.nhwc, rank + 2)
    if rank == 1:
        shape, weight = (*shape[:2], 1, shape[2]), weight[:, :, None]
    weights: tuple[Traced | None, ...]
    prepared: object
    if transposes:
        options = conv_options(convolver, convolver.geometry.spread_to(convolver.function, shape))
        operator, weights, prepared = TRANSPOSED[rank], (weight, bias), convolver.filters
    else:
        options = conv_options(convolver)
        operator, weights, prepared = CONVOLUTIONS[rank], (weight, bias, None), convolver
    if rank == 1:
        return call_on_signals(operator, x, weights, options, out, prepared)
    return call(operator, (x, *weights), options, out, prepared)


def convolve(
    rank: int,
    x: object,
    weight: object,
    bias: object,
    arguments: ConvArguments,
    out: Operand | np.ndarray | None,
    **transposition: Sizes,
) -> Any:
    """A transposed convolution has the keyword ``output_padding``."""
    name = (TRANSPOSED if transposition else CONVOLUTIONS)[rank].name
    images, filters = as_input(name, "x", x), as_input(name, "weight", weight)
    shifts = None if bias is None else as_input(name, "bias", bias)
    for key, value in transposition.items():
        transposition[key] = window_values(name, key, value, 0, rank)
    convolver = arguments.convolver(
        name, rank, filters, shifts, output_padding=transposition.get("output_padding")
    )
    return apply_convolver(convolver, rank, bool(transposition), images, filters, shifts, out)
