"""Convolution, pooling and resizing. One dimension is run as a single row of two."""

from collections.abc import Sequence
from typing import Any

from fastnorm import functional
from fastnorm.arrays.arguments import is_float
from fastnorm.arrays.lengths import is_free
from fastnorm.graph.rules.norms import UNACTIVATED
from fastnorm.graph.trace import Tracer
from fastnorm.jobs.convolver import Geometry, geometry_of
from fastnorm.operand.syntax import apply
from fastnorm.operators import images
from fastnorm.operators.shapes import BROADCAST, CONCATENATE
from fastnorm.torch.translations.layers import check_product
from fastnorm.torch.translations.table import TRANSLATIONS, Call, require, translates


def _as_image(x: Any) -> Any:
    require(x.ndim in (3, 4), f"it has {x.ndim - 2} spatial axes")
    require(is_float(x.dtype), "it is of integers")
    return x[:, :, None] if x.ndim == 3 else x


def _pair(x: Any, values: Sequence[Any], default: int) -> tuple[Any, Any]:
    return (default if x.ndim == 3 else values[0], values[-1])


def _zeros_along(value: Any, axis: int) -> int | None:
    """Its length, if it is a border of zeros."""
    known = node.inputs[0].data if (node := value.made_by(BROADCAST)) else value.data
    is_zero = value.shape[axis] == 0 or (known is not None and not known.any())
    return value.shape[axis] if is_zero and not is_free(value.shape[axis]) else None


def _unpadded(x: Any, geometry: Geometry) -> tuple[Any, Geometry]:
    """Takes in zeros that were put around the image, as "same" padding at a stride does."""
    windows, after = list(geometry.windows), list(geometry.padding_after)
    while (node := x.value.made_by(CONCATENATE)) and len(node.inputs) == 3 and node.options["axis"] > 1:
        axis, (first, middle, last) = node.options["axis"], node.inputs
        low, high = _zeros_along(first, axis), _zeros_along(last, axis)
        if low is None or high is None or middle.like.size == 0:
            break
        windows[axis - 2] = windows[axis - 2]._replace(padding=windows[axis - 2].padding + low)
        after[axis - 2] += high
        x = Tracer(x._trace, middle)
    return x, geometry._replace(windows=(windows[0], windows[1]), padding_after=(after[0], after[1]))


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
    image, filters = _as_image(x), _as_image(weight)
    steps = _pair(x, stride, 1), _pair(x, padding, 0), _pair(x, dilation, 1)
    geometry = geometry_of("convolution", filters.shape, *steps, groups)
    if transposed:
        extras = _pair(x, output_padding, 0)
        after = tuple(window.padding - extra for window, extra in zip(geometry.windows, extras))
        plane = tuple(
            (length - 1) * window.stride + (window.size - 1) * window.dilation + 1 - window.padding - end
            for length, window, end in zip(image.shape[2:], geometry.windows, after)
        )
        geometry = geometry._replace(padding_after=(after[0], after[1]))
        y = apply(images.CONV_TRANSPOSE, image, filters, bias, geometry=geometry, plane=plane)
    else:
        image, geometry = _unpadded(image, geometry)
        options = {"geometry": geometry, "algorithm": "auto", "nhwc": False, **UNACTIVATED}
        y = apply(images.CONV, image, filters, bias, None, **options)
    return y[:, :, 0] if x.ndim == 3 else y


def _pooled(function: Any, x: Any, size: Any, stride: Any, padding: Any, **options: bool) -> Any:
    require(is_float(x.dtype), "it is of integers")
    size, stride, padding = ((one[0], one[-1]) for one in (size, stride or size, padding))
    y = function(x if x.ndim == 4 else x[None], size, stride=stride, padding=padding, **options)
    return y if x.ndim == 4 else y[0]


@translates("max_pool2d_with_indices")
def _max_pool(_: Call, x: Any, size: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool) -> Any:
    require(set(dilation) == {1}, "it is dilated")
    return [_pooled(functional.max_pool2d, x, size, stride, padding, ceil_mode=ceil_mode)]


@translates("avg_pool2d")
def _average_pool(
    _: Call, x: Any, size: Any, stride: Any, padding: Any, ceil_mode: bool, counts_padding: bool, divisor: Any
) -> Any:
    require(divisor is None, "it has a divisor of its own")
    options = {"ceil_mode": ceil_mode, "count_include_pad": counts_padding}
    return _pooled(functional.avg_pool2d, x, size, stride, padding, **options)


def _tiles(x: Any, plane: Sequence[Any]) -> Any:
    require(not any(length % one for length, one in zip(x.shape[-2:], plane)), "its windows overlap")
    (height, width), (rows, columns) = x.shape[-2:], plane
    return x.reshape(*x.shape[:-2], rows, height // rows, columns, width // columns)


translates("_adaptive_avg_pool2d")(lambda call, x, plane: _tiles(call.operand(x), plane).mean((-3, -1)))
translates("adaptive_max_pool2d")(lambda _, x, plane: [_tiles(x, plane).max((-3, -1))])


def _interpolate(
    _: Call, x: Any, size: Any, scales: Any, mode: str, corners: Any, recomputes: Any, antialias: bool
) -> Any:
    require(mode in ("nearest", "linear", "bilinear"), f"its mode is {mode!r}")
    require(not antialias, "it is antialiased")
    image, mode = _as_image(x), "nearest" if mode == "nearest" else "bilinear"
    if scales and recomputes:
        size, scales = [int(length * scale) for length, scale in zip(x.shape[2:], scales)], None
    size, scales = (one and _pair(x, one, 1) for one in (size, scales))
    y = functional.resize(image, size, scale=scales, mode=mode, align_corners=bool(corners))
    return y[:, :, 0] if x.ndim == 3 else y


TRANSLATIONS["fastnorm.interpolate.default"] = _interpolate
