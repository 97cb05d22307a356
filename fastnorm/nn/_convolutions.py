"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, Sizes, choice, flag, integer, window_values
from fastnorm.functional.convolving import apply_convolver
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.conv.filters import Filters
from fastnorm.launch.conv.geometry import geometry_of
from fastnorm.nn._module import Module, for_input, layer_input, learning_input
from fastnorm.nn._parameters import parameter_type, uniform
from fastnorm.operators.base import Traced

_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


class _Prepared(NamedTuple):
    """A layer's convolver, and the options and weights that it was made from."""

    version: object
    weight: np.ndarray
    bias: np.ndarray | None
    convolver: Convolver


class _Convolution(Module):
    """A convolution layer prepares its weights once, and again when they change."""

    _rank: ClassVar[int]
    _transposes: ClassVar[bool] = False
    _prepared: _Prepared | None = None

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
        choice(name, "padding_mode", padding_mode, ("zeros",) if self._transposes else tuple(_PADDING_MODES))
        for count, side in ((in_channels, "input"), (out_channels, "output")):
            if count % groups:
                raise ValueError(f"{name}: groups must divide the {count} {side} channels, not be {groups}")
        first, second = (in_channels, out_channels) if self._transposes else (out_channels, in_channels)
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
        version, (weight, bias) = self._version, for_input(None, self.weight, self.bias)
        prepared = self._prepared
        if prepared and prepared.version is not version:
            prepared = None
        if prepared and weight is prepared.weight and bias is prepared.bias:
            return prepared.convolver
        if prepared and weight.dtype in COMPUTE_TYPES:
            # After a step of training only the values are new, and nothing needs checking.
            old = prepared.convolver
            filters = Filters(weight.reshape(old.filters.weight.shape), bias)
            convolver = Convolver(old.function, filters, old.geometry, old.activation)
        else:
            geometry = self._geometry()
            if self.padding_mode != "zeros":
                geometry["padding"] = 0
            convolver = Convolver.checked(type(self).__name__, weight, bias, **geometry)
        convolver.filters.is_reused = True
        vars(self)["_prepared"] = _Prepared(version, weight, bias, convolver)
        return convolver

    def _convolved(self, given: object, convolver: Convolver) -> Traced:
        x = layer_input(convolver.function, "x", learning_input(self, given))
        if x.ndim == self._rank + 1:
            return self._convolved(np.expand_dims(x, 0), convolver)[0]
        if self.padding_mode != "zeros":
            windows, after, *_ = geometry_of(convolver.function, self.weight.shape, **self._geometry())
            widths = [(window.padding, end) for window, end in zip(windows, after)][-self._rank :]
            x = np.pad(x, [(0, 0), (0, 0), *widths], _PADDING_MODES[self.padding_mode])  # type: ignore[call-overload]
        weight, bias = for_input(x, self.weight, self.bias)
        return apply_convolver(convolver, self._rank, self._transposes, x, weight, bias)

    def forward(self, x: Any) -> Any:
        return self._convolved(x, self._convolver())


class _Transposed(_Convolution):
    _transposes = True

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
    """Applies :func:`~fastnorm.conv1d` with its own weights.

    It takes the parameters of :class:`Conv2d`.

    Examples
    --------
    >>> fn.nn.Conv1d(3, 8, 5)(np.ones((1, 3, 100), np.float32)).shape
    (1, 8, 96)
    """

    _rank = 1


class Conv2d(_Convolution):
    """Applies :func:`~fastnorm.conv2d` with its own weights, which it prepares only when they change.

    Parameters
    ----------
    in_channels, out_channels : int
        The number of channels in the input and in the result.
    kernel_size, stride, dilation : int or sequence of int
        The size of a filter, and the steps between windows and between taps; see :ref:`windows`.
    padding : int, sequence of int, "same" or "valid"
        The values that are added on each side.
    groups : int
        The number of groups of channels that are convolved separately.
    bias : bool
        Whether it learns a bias.
    padding_mode : {"zeros", "reflect", "replicate", "circular"}
        What the padding holds.
    device, dtype : optional
        Where the weights lie and their type; see :ref:`layers`.

    Examples
    --------
    >>> fn.nn.Conv2d(3, 8, 3, stride=2, padding=1)(np.ones((1, 3, 10, 10), np.float32)).shape
    (1, 8, 5, 5)
    """

    _rank = 2


class Conv3d(_Convolution):
    """Applies :func:`~fastnorm.conv3d` with its own weights.

    It takes the parameters of :class:`Conv2d`.

    Examples
    --------
    >>> fn.nn.Conv3d(1, 8, 3)(np.ones((1, 1, 4, 6, 6), np.float32)).shape
    (1, 8, 2, 4, 4)
    """

    _rank = 3


class ConvTranspose1d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose1d` with its own weights.

    It takes the parameters of :class:`ConvTranspose2d`.

    Examples
    --------
    >>> fn.nn.ConvTranspose1d(8, 1, 4, stride=4)(np.ones((1, 8, 10), np.float32)).shape
    (1, 1, 40)
    """

    _rank = 1


class ConvTranspose2d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose2d` with its own weights.

    A stride above 1 allows several sizes of result. A call may pick one with `output_size`.

    It takes the parameters of :class:`Conv2d`, with these differences.

    Parameters
    ----------
    padding : int or sequence of int
        The values that are cut from each side of the result.
    output_padding : int or sequence of int
        The values that are added at the end of each axis, where a call gives no `output_size`.
    padding_mode : {"zeros"}
        No other mode is allowed.

    Examples
    --------
    >>> layer, x = fn.nn.ConvTranspose2d(8, 3, 3, stride=2), np.ones((1, 8, 4, 4), np.float32)
    >>> layer(x).shape, layer(x, output_size=(10, 10)).shape
    ((1, 3, 9, 9), (1, 3, 10, 10))
    """

    _rank = 2


class ConvTranspose3d(_Transposed):
    """Applies :func:`~fastnorm.conv_transpose3d` with its own weights.

    It takes the parameters of :class:`ConvTranspose2d`.

    Examples
    --------
    >>> fn.nn.ConvTranspose3d(8, 1, 2, stride=2)(np.ones((1, 8, 2, 3, 3), np.float32)).shape
    (1, 1, 4, 6, 6)
    """

    _rank = 3
