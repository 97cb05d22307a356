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
        name, sizes = (
            type(self).__name__,
            list(given) if isinstance(given, Sequence | np.ndarray) else [given] * self._rank,
        )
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
    """Applies :func:`~fastnorm.max_pool1d`. It does not support `dilation` or `return_indices`."""

    _rank = 1


class MaxPool2d(_MaxPool):
    """Applies :func:`~fastnorm.max_pool2d`. It does not support `dilation` or `return_indices`."""

    _rank = 2


class MaxPool3d(_MaxPool):
    """Applies :func:`~fastnorm.max_pool3d`. It does not support `dilation` or `return_indices`."""

    _rank = 3


class AvgPool1d(_AvgPool):
    """Applies :func:`~fastnorm.avg_pool1d`."""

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
    """Applies :func:`~fastnorm.avg_pool2d`. It does not support `divisor_override`."""

    _rank = 2


class AvgPool3d(_AvgPool):
    """Applies :func:`~fastnorm.avg_pool3d`. It does not support `divisor_override`."""

    _rank = 3


class AdaptiveAvgPool1d(_AdaptiveAvgPool):
    """Averages down to `output_size`; None keeps an axis as it is."""

    _rank = 1


class AdaptiveAvgPool2d(_AdaptiveAvgPool):
    """Averages down to `output_size`; None keeps an axis as it is."""

    _rank = 2


class AdaptiveAvgPool3d(_AdaptiveAvgPool):
    """Averages down to `output_size`; None keeps an axis as it is."""

    _rank = 3
