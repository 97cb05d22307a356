"""Pooling layers."""

from typing import Any

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import COMPUTE_TYPES, Pair, flag, integer, two_values, window_pair
from fastnorm.jobs.images import kernel_shape
from fastnorm.jobs.pooling import window_options
from fastnorm.nn._module import Module
from fastnorm.operand.syntax import Operand


def _refuse(layer: str, name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise ValueError(f"{layer}: {name} other than {allowed[0]} is not supported, and is {value!r}")


class _Pool(Module):
    def _pool(self, x: Any) -> Any:
        raise NotImplementedError

    def forward(self, x: Any) -> Any:
        rank = x.ndim if isinstance(x, Operand) else np.ndim(x)
        return self._pool(np.expand_dims(x, 0))[0] if rank == 3 else self._pool(x)


class MaxPool2d(_Pool):
    """:func:`~fastnorm.max_pool2d`, without `dilation` or `return_indices`."""

    dilation: int | Pair = 1
    return_indices = False

    def __init__(
        self,
        kernel_size: int | Pair,
        stride: int | Pair | None = None,
        padding: int | Pair = 0,
        dilation: int | Pair = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        self.kernel_size, self.stride, self.padding = window_options(
            "MaxPool2d", kernel_size, stride, padding
        )
        self.ceil_mode = flag("MaxPool2d", "ceil_mode", ceil_mode)
        self._check(dilation, return_indices)

    def _check(self, dilation: int | Pair, return_indices: bool) -> None:
        if type(dilation) is not int or dilation != 1:
            _refuse("MaxPool2d", "dilation", window_pair("MaxPool2d", "dilation", dilation, 1), (1, 1))
        _refuse("MaxPool2d", "return_indices", return_indices, False)

    def _pool(self, x: Any) -> Any:
        self._check(self.dilation, self.return_indices)
        return functional.max_pool2d(
            x, self.kernel_size, stride=self.stride, padding=self.padding, ceil_mode=self.ceil_mode
        )


class AvgPool2d(_Pool):
    """:func:`~fastnorm.avg_pool2d`, without `divisor_override`."""

    divisor_override = None

    def __init__(
        self,
        kernel_size: int | Pair,
        stride: int | Pair | None = None,
        padding: int | Pair = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: None = None,
    ) -> None:
        self.kernel_size, self.stride, self.padding = window_options(
            "AvgPool2d", kernel_size, stride, padding
        )
        self.ceil_mode = flag("AvgPool2d", "ceil_mode", ceil_mode)
        self.count_include_pad = flag("AvgPool2d", "count_include_pad", count_include_pad)
        _refuse("AvgPool2d", "divisor_override", divisor_override, None)

    def _pool(self, x: Any) -> Any:
        _refuse("AvgPool2d", "divisor_override", self.divisor_override, None)
        return functional.avg_pool2d(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            ceil_mode=self.ceil_mode,
            count_include_pad=self.count_include_pad,
        )


class AdaptiveAvgPool2d(_Pool):
    """Averages down to `output_size`; None keeps an axis as it is."""

    def __init__(self, output_size: int | tuple[int | None, int | None]) -> None:
        sizes = two_values("AdaptiveAvgPool2d", "output_size", output_size)
        self.output_size = tuple(
            None if one is None else integer("AdaptiveAvgPool2d", "output_size", one, 1) for one in sizes
        )

    def _pool(self, x: Any) -> Any:
        plane = kernel_shape("AdaptiveAvgPool2d", np.shape(x), False)[2:]
        wanted = two_values("AdaptiveAvgPool2d", "output_size", self.output_size)
        sizes = [size or length for size, length in zip(wanted, plane)]
        down, across = (1 if length % size else length // size for size, length in zip(sizes, plane))
        x = functional.avg_pool2d(x, (down, across))
        dtype = x.dtype
        for axis, size, length in zip((2, 3), sizes, plane):
            if length % size:
                # Uneven windows overlap, and are taken one by one.
                windows = [range(i * length // size, -(-(i + 1) * length // size)) for i in range(size)]
                # NumPy's sums of bfloat16 stall.
                x = x.astype(COMPUTE_TYPES[dtype], copy=False)
                x = np.stack([np.take(x, window, axis).mean(axis) for window in windows], axis)
        return x.astype(dtype, copy=False)
