"""Convolution, pooling and resizing. One dimension is run as a single row of two."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.graph.rules.norms import UNACTIVATED
from fastnorm.jobs.geometry import geometry_of
from fastnorm.jobs.stretches import MODE_RANKS
from fastnorm.operand.syntax import apply
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.torch.translations.layers import check_product
from fastnorm.torch.translations.table import TRANSLATIONS, Call, require, translates


@translates("convolution")
def _convolution(
    call: Call,
    x: Any,
    weight: Any,
    bias: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    check_product(call)
    require(is_float(x.dtype), "it is of integers")
    rank, extras = x.ndim - 2, output_padding if transposed else None
    geometry = geometry_of("convolution", weight.shape, stride, padding, dilation, groups, rank, extras)
    image, filters = (one[:, :, None] if rank == 1 else one for one in (x, weight))
    if transposed:
        plane = geometry.spread_to("convolution", image.shape)
        y = apply(TRANSPOSED[image.ndim - 2], image, filters, bias, geometry=geometry, plane=plane)
    else:
        options = {"geometry": geometry, "algorithm": "auto", "nhwc": False, **UNACTIVATED}
        y = apply(CONVOLUTIONS[image.ndim - 2], image, filters, bias, None, **options)
    return y[:, :, 0] if rank == 1 else y


def _pooled(function: Any, rank: int, x: Any, size: Any, stride: Any, padding: Any, **options: bool) -> Any:
    require(is_float(x.dtype), "it is of integers")
    y = function(
        x if x.ndim == rank + 2 else x[None], size, stride=stride or size, padding=padding, **options
    )
    return y if x.ndim == rank + 2 else y[0]


def _tiles(x: Any, lengths: Sequence[Any]) -> tuple[Any, tuple[int, ...]]:
    """With each pooled axis cut in two, and the axes within a window."""
    rank = len(lengths)
    require(not any(length % one for length, one in zip(x.shape[-rank:], lengths)), "its windows overlap")
    cuts = [part for length, one in zip(x.shape[-rank:], lengths) for part in (one, length // one)]
    return x.reshape(*x.shape[:-rank], *cuts), tuple(range(1 - 2 * rank, 0, 2))


def _pools(rank: int, maximum: Any, average: Any) -> None:
    @translates(f"max_pool{rank}d_with_indices")
    def max_pool(
        _: Call, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> Any:
        require(set(dilation) == {1}, "it is dilated")
        return [_pooled(maximum, rank, x, size, stride, padding, ceil_mode=ceil_mode)]

    @translates(f"avg_pool{rank}d")
    def average_pool(
        _: Call, x: Any, size: Any, stride: Any, padding: Any, ceil_mode: bool, padded: bool, divisor: Any
    ) -> Any:
        require(divisor is None, "it has a divisor of its own")
        return _pooled(average, rank, x, size, stride, padding, ceil_mode=ceil_mode, count_include_pad=padded)

    translates(f"_adaptive_avg_pool{rank}d")(lambda call, x, size: np.mean(*_tiles(call.operand(x), size)))
    translates(f"adaptive_max_pool{rank}d")(lambda _, x, size: [np.max(*_tiles(x, size))])


_pools(2, functional.max_pool2d, functional.avg_pool2d)
_pools(3, functional.max_pool3d, functional.avg_pool3d)


def _interpolate(
    _: Call, x: Any, size: Any, scales: Any, mode: str, corners: Any, recomputes: Any, antialias: bool
) -> Any:
    require(is_float(x.dtype), "it is of integers")
    require(mode in MODE_RANKS, f"its mode is {mode!r}")
    if scales and recomputes:
        size, scales = [int(length * scale) for length, scale in zip(x.shape[2:], scales)], None
    return functional.resize(
        x, size, scale=scales, mode=mode, align_corners=bool(corners), antialias=antialias
    )


TRANSLATIONS["fastnorm.interpolate.default"] = _interpolate
