"""Convolution layers."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import Pair, choice, flag, integer, window_pair
from fastnorm.jobs.convolver import Convolver, geometry_of
from fastnorm.nn._module import Module, for_input
from fastnorm.nn._parameters import parameter_type, uniform
from fastnorm.operand.calls import conv_options
from fastnorm.operand.syntax import Operand
from fastnorm.operators.images import CONV
from fastnorm.tensor.modes import modes

_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class Conv2d(Module):
    """:func:`~fastnorm.conv2d` with its own weights. It prepares them once, and again when they change."""

    _prepared: tuple[Any, ...] = (None, None, None, None)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Pair,
        stride: int | Pair = 1,
        padding: int | Pair | str = 0,
        dilation: int | Pair = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name = "Conv2d"
        self.in_channels = integer(name, "in_channels", in_channels, 1)
        self.out_channels = integer(name, "out_channels", out_channels, 1)
        self.kernel_size = window_pair(name, "kernel_size", kernel_size, 1)
        self.stride, self.dilation = (
            window_pair(name, "stride", stride, 1),
            window_pair(name, "dilation", dilation, 1),
        )
        self.padding = padding if isinstance(padding, str) else window_pair(name, "padding", padding, 0)
        self.groups, self.padding_mode = integer(name, "groups", groups, 1), padding_mode
        choice(name, "padding_mode", padding_mode, tuple(_PADDING_MODES))
        if in_channels % groups:
            raise ValueError(f"{name}: groups must divide the {in_channels} input channels, not be {groups}")
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        geometry_of(name, shape, stride, padding, dilation, groups)
        fan_in, dtype = shape[1] * shape[2] * shape[3], parameter_type(name, device, dtype)
        self.weight = uniform(shape, fan_in, dtype)
        self.bias = uniform(out_channels, fan_in, dtype) if flag(name, "bias", bias) else None

    def _convolver(self) -> Convolver:
        # Holding the arrays makes them shared, so changed weights are other arrays.
        now: tuple[Any, ...] = (self._version, *for_input(None, self.weight, self.bias))
        prepared = self._prepared
        if now[0] is not prepared[0] or now[1] is not prepared[1] or now[2] is not prepared[2]:
            padding = self.padding if self.padding_mode == "zeros" else 0
            geometry: dict[str, Any] = {
                "stride": self.stride,
                "padding": padding,
                "dilation": self.dilation,
                "groups": self.groups,
            }
            vars(self)["_prepared"] = prepared = (*now, Convolver.checked("Conv2d", *now[1:], **geometry))
        return prepared[3]

    def forward(self, x: Any) -> Any:
        if (x.ndim if isinstance(x, Operand) else np.ndim(x)) == 3:
            return self.forward(np.expand_dims(x, 0))[0]
        if self.padding_mode != "zeros":
            windows, after, *_ = geometry_of(
                "Conv2d", self.weight.shape, self.stride, self.padding, self.dilation
            )
            widths = [(0, 0), (0, 0), *((window.padding, end) for window, end in zip(windows, after))]
            x = np.pad(x, widths, _PADDING_MODES[self.padding_mode])  # type: ignore[call-overload]
        convolver = self._convolver()
        if not isinstance(x, Operand):
            return convolver(x)
        if not modes.recording and (result := x._call(convolver, {"x": x})) is not NotImplemented:
            return result
        inputs = x, *for_input(x, self.weight, self.bias), None
        return x._apply(CONV, inputs, conv_options(convolver) | {"prepared": convolver.filters})
