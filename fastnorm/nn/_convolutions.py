"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, Sizes, choice, flag, integer, real_array, window_values
from fastnorm.functional.convolving import apply_convolver
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import geometry_of
from fastnorm.nn._module import Module, for_input, learning_input
from fastnorm.nn._parameters import parameter_type, uniform
from fastnorm.operand.syntax import Operand

_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Convolution(Module):
    """A convolution layer prepares its weights once, and again when they change."""

    _rank: ClassVar[int]
    _prepared: tuple[Any, ...] = (None, None, None, None)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        name, rank = type(self).__name__, self._rank
        self.in_channels = integer(name, "in_channels", in_channels, 1)
        self.out_channels = integer(name, "out_channels", out_channels, 1)
        self.kernel_size = window_values(name, "kernel_size", kernel_size, 1, rank)
        self.stride = window_values(name, "stride", stride, 1, rank)
        self.dilation = window_values(name, "dilation", dilation, 1, rank)
        self.padding = (
            padding if isinstance(padding, str) else window_values(name, "padding", padding, 0, rank)
        )
        self.groups, self.padding_mode = integer(name, "groups", groups, 1), padding_mode
        transposes = isinstance(self, _Transposed)
        choice(name, "padding_mode", padding_mode, ("zeros",) if transposes else tuple(_PADDING_MODES))
        for count, side in ((in_channels, "input"), (out_channels, "output")):
            if count % groups:
                raise ValueError(f"{name}: groups must divide the {count} {side} channels, not be {groups}")
        first, second = (in_channels, out_channels) if transposes else (out_channels, in_channels)
        shape = (first, second // groups, *self.kernel_size)
        geometry_of(name, shape, **self._geometry())
        fan_in, dtype = math.prod(shape[1:]), parameter_type(name, device, dtype)
        self.weight = uniform(shape, fan_in, dtype)
        self.bias = uniform(out_channels, fan_in, dtype) if flag(name, "bias", bias) else None

    def _geometry(self) -> dict[str, Any]:
        options = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return options | {"groups": self.groups, "rank": self._rank}

    def _convolver(self) -> Convolver:
        # Holding the arrays makes them shared, so changed weights are other arrays.
        now: tuple[Any, ...] = (self._version, *for_input(None, self.weight, self.bias))
        prepared = self._prepared
        same_options = now[0] is prepared[0] and prepared[3] is not None
        if same_options and now[1] is prepared[1] and now[2] is prepared[2]:
            return prepared[3]
        if same_options and now[1].dtype in COMPUTE_TYPES:
            # After a step of training only the values are new, and nothing needs checking.
            old = prepared[3]
            filters = Filters(now[1].reshape(old.filters.weight.shape), now[2])
            convolver = Convolver(old.function, filters, old.geometry, old.activation)
        else:
            geometry = self._geometry()
            if self.padding_mode != "zeros":
                geometry["padding"] = 0
            convolver = Convolver.checked(type(self).__name__, *now[1:], **geometry)
        convolver.filters.is_reused = True
        vars(self)["_prepared"] = (*now, convolver)
        return convolver

    def _convolved(self, x: Any, convolver: Convolver) -> Any:
        x = learning_input(self, x)
        x = x if isinstance(x, Operand) else real_array(convolver.function, "x", x)
        if x.ndim == self._rank + 1:
            return self._convolved(np.expand_dims(x, 0), convolver)[0]
        if self.padding_mode != "zeros":
            windows, after, *_ = geometry_of(convolver.function, self.weight.shape, **self._geometry())
            widths = [(window.padding, end) for window, end in zip(windows, after)][-self._rank :]
            x = np.pad(x, [(0, 0), (0, 0), *widths], _PADDING_MODES[self.padding_mode])  # type: ignore[call-overload]
        transposes = isinstance(self, _Transposed)
        weight, bias = for_input(x, self.weight, self.bias)
        return apply_convolver(convolver, self._rank, transposes, x, weight, bias)

    def forward(self, x: Any) -> Any:
        return self._convolved(x, self._convolver())


class _Transposed(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: object = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        self.output_padding = window_values(
            type(self).__name__, "output_padding", output_padding, 0, self._rank
        )
        window = kernel_size, stride, padding, dilation
        super().__init__(in_channels, out_channels, *window, groups, bias, padding_mode, device, dtype)

    def _geometry(self) -> dict[str, Any]:
        return super()._geometry() | {"output_padding": self.output_padding}

    def forward(self, x: Any, output_size: Sequence[int] | None = None) -> Any:
        """`output_size` picks among the sizes that a stride above 1 allows, in place of `output_padding`."""
        convolver, rank = self._convolver(), self._rank
        if output_size is not None:
            name, wanted = convolver.function, tuple(output_size)[-rank:]
            axes = zip(np.shape(x)[-rank:], convolver.geometry.windows[-rank:])
            least = [
                (n - 1) * window.stride + (window.size - 1) * window.dilation + 1 - 2 * window.padding
                for n, window in axes
            ]
            extras = [size - shortest for size, shortest in zip(wanted, least)]
            if len(extras) != rank or not all(0 <= extra < step for extra, step in zip(extras, self.stride)):
                raise ValueError(f"{name}: output_size must be within a stride of {least}, not {output_size}")
            options: dict[str, Any] = self._geometry() | {"output_padding": extras}
            geometry = geometry_of(name, self.weight.shape, **options)
            convolver = Convolver(name, convolver.filters, geometry, convolver.activation)
        return self._convolved(x, convolver)


class Conv1d(_Convolution):
    """Applies :func:`~fastnorm.conv1d` with its own weights."""

    _rank = 1


class Conv2d(_Convolution):
    """Applies :func:`~fastnorm.conv2d` with its own weights. It prepares them only when they change."""

    _rank = 2


class Conv3d(_Convolution):
    """Applies :func:`~fastnorm.conv3d` with its own weights."""

    _rank = 3


class ConvTranspose1d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose1d` with its own weights."""

    _rank = 1


class ConvTranspose2d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose2d` with its own weights. A call may give `output_size`."""

    _rank = 2


class ConvTranspose3d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose3d` with its own weights."""

    _rank = 3
