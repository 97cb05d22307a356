"""Pooling layers."""

from collections.abc import Callable, Sequence
from typing import ClassVar, cast

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import COMPUTE_TYPES, Sizes, flag, integer, window_values
from fastnorm.launch.images import kernel_shape
from fastnorm.launch.pool.pooling import window_options
from fastnorm.nn._module import Module, layer_input
from fastnorm.operand.hints import Array, Input
from fastnorm.operators.base import Traced

# By the number of spatial axes.
_ByRank = dict[int, Callable[..., Traced]]
_MAXIMA: _ByRank = {1: functional.max_pool1d, 2: functional.max_pool2d, 3: functional.max_pool3d}
_AVERAGES: _ByRank = {1: functional.avg_pool1d, 2: functional.avg_pool2d, 3: functional.avg_pool3d}


class _Pool(Module):
    _rank: ClassVar[int]

    def _pool(self, x: Traced) -> Traced:
        raise NotImplementedError

    def _require(self, name: str, value: object, allowed: object) -> None:
        if value != allowed:
            raise ValueError(
                f"{type(self).__name__}: {name} other than {allowed} is not supported, and is {value!r}"
            )

    def forward(self, x: Input[Array]) -> Array:
        values = layer_input(type(self).__name__, "x", x)
        return cast(
            Array, self._pool(values[None])[0] if values.ndim == self._rank + 1 else self._pool(values)
        )


class _Sliding(_Pool):
    def _set_window(self, kernel_size: Sizes, stride: Sizes | None, padding: Sizes, ceil_mode: bool) -> None:
        name = type(self).__name__
        self.kernel_size, self.stride, self.padding = window_options(
            name, kernel_size, stride, padding, self._rank
        )
        self.ceil_mode = flag(name, "ceil_mode", ceil_mode)

    def _slide(self, functions: _ByRank, x: Traced, **options: bool) -> Traced:
        return functions[self._rank](
            x, self.kernel_size, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode, **options
        )


class _MaxPool(_Sliding):
    dilation: Sizes = 1
    return_indices = False

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self._set_window(kernel_size, stride, padding, ceil_mode)
        self._check(dilation, return_indices)

    def _check(self, dilation: Sizes, return_indices: bool) -> None:
        if type(dilation) is not int or dilation != 1:
            steps = window_values(type(self).__name__, "dilation", dilation, 1, self._rank)
            self._require("dilation", steps, (1,) * self._rank)
        self._require("return_indices", return_indices, False)

    def _pool(self, x: Traced) -> Traced:
        self._check(self.dilation, self.return_indices)
        return self._slide(_MAXIMA, x)


class _AvgPool(_Sliding):
    divisor_override = None

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: None = None,
    ) -> None:
        self._set_window(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = flag(type(self).__name__, "count_include_pad", count_include_pad)
        self._require("divisor_override", divisor_override, None)

    def _pool(self, x: Traced) -> Traced:
        self._require("divisor_override", self.divisor_override, None)
        return self._slide(_AVERAGES, x, count_include_pad=self.count_include_pad)


class _AdaptiveAvgPool(_Pool):
    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        self.output_size = self._sizes(output_size)

    def _sizes(self, given: int | Sequence[int | None]) -> tuple[int | None, ...]:
        name = type(self).__name__
        sizes = list(given) if isinstance(given, Sequence | np.ndarray) else [given] * self._rank
        if len(sizes) != self._rank:
            raise ValueError(f"{name}: output_size must be one number or one for each axis, not {given!r}")
        return tuple(None if size is None else integer(name, "output_size", size, 1) for size in sizes)

    def _pool(self, x: Traced) -> Traced:
        plane = kernel_shape(type(self).__name__, np.shape(x), False, self._rank + 2)[2:]
        sizes = [size or length for size, length in zip(self._sizes(self.output_size), plane)]
        x = _AVERAGES[self._rank](
            x, [1 if length % size else length // size for size, length in zip(sizes, plane)]
        )
        dtype = x.dtype
        for axis, (size, length) in enumerate(zip(sizes, plane), 2):
            if length % size:
                # Uneven windows overlap, and are taken one by one.
                windows = [range(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
                # NumPy's sums of bfloat16 stall.
                x = x.astype(COMPUTE_TYPES[dtype], copy=False)
                x = np.stack([np.take(x, window, axis).mean(axis) for window in windows], axis)
        return x.astype(dtype, copy=False)


class MaxPool1d(_MaxPool):
    """Applies :func:`~fastnorm.max_pool1d`.

    It takes the parameters of :class:`MaxPool2d`.

    Examples
    --------
    >>> fn.nn.MaxPool1d(2)(np.float32([[[1, 3, 6, 2]]]))
    array([[[3., 6.]]], dtype=float32)
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """Applies :func:`~fastnorm.max_pool2d`.

    Parameters
    ----------
    kernel_size : int or sequence of int
        The size of a window; see :ref:`windows`.
    stride : int or sequence of int, optional
        The step between windows. It defaults to `kernel_size`.
    padding : int or sequence of int
        The padding on each side, which may be at most half of `kernel_size`.
    dilation, return_indices : optional
        They are not supported, so leave them at their defaults.
    ceil_mode : bool
        Whether to keep a last window that reaches past the end.

    Examples
    --------
    >>> fn.nn.MaxPool2d(2)(np.float32([[[[1, 2], [3, 6]]]]))
    array([[[[6.]]]], dtype=float32)
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """Applies :func:`~fastnorm.max_pool3d`.

    It takes the parameters of :class:`MaxPool2d`.

    Examples
    --------
    >>> fn.nn.MaxPool3d(2)(np.ones((1, 8, 4, 6, 6), np.float32)).shape
    (1, 8, 2, 3, 3)
    """

    _rank = 3


class AvgPool1d(_AvgPool):
    """Applies :func:`~fastnorm.avg_pool1d`.

    It takes the parameters of :class:`AvgPool2d`, without `divisor_override`.

    Examples
    --------
    >>> fn.nn.AvgPool1d(2)(np.float32([[[1, 3, 6, 2]]]))
    array([[[2., 4.]]], dtype=float32)
    """

    _rank = 1

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """Applies :func:`~fastnorm.avg_pool2d`.

    It takes the parameters of :class:`MaxPool2d` that describe the window, and these.

    Parameters
    ----------
    count_include_pad : bool
        Whether the padding counts as zeros in the mean. Otherwise it is left out.
    divisor_override : None
        It is not supported.

    Examples
    --------
    >>> fn.nn.AvgPool2d(2)(np.float32([[[[1, 2], [3, 6]]]]))
    array([[[[3.]]]], dtype=float32)
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """Applies :func:`~fastnorm.avg_pool3d`.

    It takes the parameters of :class:`AvgPool2d`.

    Examples
    --------
    >>> fn.nn.AvgPool3d(2)(np.ones((1, 8, 4, 6, 6), np.float32)).shape
    (1, 8, 2, 3, 3)
    """

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages signals to a fixed length.

    It takes the parameters of :class:`AdaptiveAvgPool2d`.

    Examples
    --------
    >>> fn.nn.AdaptiveAvgPool1d(1)(np.float32([[[1, 3, 6, 2]]]))
    array([[[3.]]], dtype=float32)
    """

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages images over windows that are chosen to give a result of a fixed size.

    Parameters
    ----------
    output_size : int, or sequence of int or None
        The new length of every spatial axis, or of each. None keeps an axis as it is.

    Examples
    --------
    >>> fn.nn.AdaptiveAvgPool2d((1, None))(np.ones((1, 8, 7, 5), np.float32)).shape
    (1, 8, 1, 5)
    """

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages volumes to a fixed size.

    It takes the parameters of :class:`AdaptiveAvgPool2d`.

    Examples
    --------
    >>> fn.nn.AdaptiveAvgPool3d(1)(np.ones((1, 8, 4, 6, 6), np.float32)).shape
    (1, 8, 1, 1, 1)
    """

    _rank = 3
