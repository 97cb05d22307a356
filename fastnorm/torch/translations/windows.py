"""Convolution, pooling, resizing and sampling. One dimension is run as a single row of two."""

from collections.abc import Callable, Sequence

import numpy as np

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.graph.translating import require
from fastnorm.launch.conv.geometry import geometry_of
from fastnorm.launch.resize.axes import MODE_RANKS
from fastnorm.operand.syntax import apply
from fastnorm.operators.base import Traced
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.options import ConvOptions
from fastnorm.operators.sampling import sampled
from fastnorm.torch.translations.layers import check_product
from fastnorm.torch.translations.table import TRANSLATIONS, AtenCall, indexed, translates

# This many overlapping windows may lie along an axis, since each is a step of its own.
_MOST_WINDOWS = 16


@translates("convolution")
def _convolution(
    call: AtenCall,
    x: Traced,
    weight: Traced,
    bias: Traced | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Traced:
    check_product(call)
    require(is_float(x.dtype), "it is of integers")
    rank, extras = x.ndim - 2, output_padding if transposed else None
    geometry = geometry_of("convolution", weight.shape, stride, padding, dilation, groups, rank, extras)
    image, filters = (x[:, :, None], weight[:, :, None]) if rank == 1 else (x, weight)
    if transposed:
        plane = geometry.spread_to("convolution", image.shape)
        y = apply(
            TRANSPOSED[image.ndim - 2], image, filters, bias, options=ConvOptions(geometry, plane=plane)
        )
    else:
        y = apply(CONVOLUTIONS[image.ndim - 2], image, filters, bias, None, options=ConvOptions(geometry))
    return y[:, :, 0] if rank == 1 else y


def _pooled(
    function: Callable[..., Traced],
    rank: int,
    x: Traced,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **options: bool,
) -> Traced:
    require(is_float(x.dtype), "it is of integers")
    y = function(
        x if x.ndim == rank + 2 else x[None], size, stride=stride or size, padding=padding, **options
    )
    return y if x.ndim == rank + 2 else y[0]


def _adaptive(reduce: Callable[..., Traced], x: Traced, counts: Sequence[int]) -> Traced:
    """Pool the last axes to these lengths."""
    rank, lengths = len(counts), x.shape[-len(counts) :]
    if not any(length % count for length, count in zip(lengths, counts)):
        cuts = [part for length, count in zip(lengths, counts) for part in (count, length // count)]
        return reduce(x.reshape(*x.shape[:-rank], *cuts), tuple(range(1 - 2 * rank, 0, 2)))
    require(max(counts) <= _MOST_WINDOWS, f"over {_MOST_WINDOWS} of its windows overlap")
    for axis, length, count in zip(range(-rank, 0), lengths, counts):
        windows = (slice(at * length // count, -(-(at + 1) * length // count)) for at in range(count))
        x = np.concatenate([reduce(indexed(x, axis, span), axis, keepdims=True) for span in windows], axis)
    return x


def _register_pools(rank: int, maximum: Callable[..., Traced], average: Callable[..., Traced]) -> None:
    @translates(f"max_pool{rank}d_with_indices")
    def max_pool(
        _: AtenCall,
        x: Traced,
        size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        ceil_mode: bool,
    ) -> list[Traced]:
        require(set(dilation) == {1}, "it is dilated")
        return [_pooled(maximum, rank, x, size, stride, padding, ceil_mode=ceil_mode)]

    @translates(f"avg_pool{rank}d")
    def average_pool(
        _: AtenCall,
        x: Traced,
        size: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        ceil_mode: bool,
        padded: bool,
        divisor: int | None,
    ) -> Traced:
        require(divisor is None, "it has a divisor of its own")
        return _pooled(average, rank, x, size, stride, padding, ceil_mode=ceil_mode, count_include_pad=padded)

    translates(f"_adaptive_avg_pool{rank}d")(lambda call, x, size: _adaptive(np.mean, call.operand(x), size))
    translates(f"adaptive_max_pool{rank}d")(lambda _, x, size: [_adaptive(np.max, x, size)])


_register_pools(2, functional.max_pool2d, functional.avg_pool2d)
_register_pools(3, functional.max_pool3d, functional.avg_pool3d)


def _interpolate(
    _: AtenCall,
    x: Traced,
    size: Sequence[int] | None,
    scales: Sequence[float] | None,
    mode: str,
    corners: bool | None,
    recomputes: bool | None,
    antialias: bool,
) -> Traced:
    require(is_float(x.dtype), "it is of integers")
    require(mode in MODE_RANKS, f"its mode is {mode!r}")
    if scales and recomputes:
        size, scales = [int(length * scale) for length, scale in zip(x.shape[2:], scales)], None
    return functional.resize(
        x, size, scale=scales, mode=mode, align_corners=bool(corners), antialias=antialias
    )


TRANSLATIONS["fastnorm.interpolate.default"] = _interpolate


@translates("grid_sampler_2d grid_sampler_3d")
def _grid_sample(call: AtenCall, x: Traced, grid: Traced, mode: int, padding: int, aligned: bool) -> Traced:
    names = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    if names == ("nearest", "reflection"):
        # PyTorch reflects a point before it rounds it, and the kernel after, which differs at ties.
        grid = call.operand(grid) - 4 * np.rint(call.operand(grid) / 4)
        grid, names = np.where(abs(grid) > 1, 2 * np.sign(grid) - grid, grid), ("nearest", "border")
    return sampled(np.moveaxis(call.operand(x), 1, -1), grid, *names, aligned)
