"""What a public function does with Tensors and traced values: it hands them to its operator."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from fastnorm.arrays.arguments import ACTIVATIONS, Shape, flag, real_array
from fastnorm.launch.conv import conv2d as convolution
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.images import has_channels_last, kernel_shape
from fastnorm.launch.pool import pooling
from fastnorm.launch.resize import photos, resize
from fastnorm.operand.dispatch import NEVER_OPERANDS, Arguments, leader
from fastnorm.operand.syntax import Operand
from fastnorm.operators import norms
from fastnorm.operators.base import Operator, Options, like
from fastnorm.operators.convolutions import CONV
from fastnorm.operators.options import (
    ConvOptions,
    ImageResizeOptions,
    NormOptions,
    PoolOptions,
    ResizeOptions,
    RunningUpdateOptions,
)
from fastnorm.operators.pools import AVG_POOLS, MAX_POOLS
from fastnorm.operators.resize import RESIZE, RESIZE_IMAGE

OnArrays = Callable[..., object]
# From a call's arguments by name, to an operator's inputs and options.
Translation = Callable[[Arguments], tuple[Sequence[object], object]]


def has_operand(*values: object) -> bool:
    for value in values:
        if value is not None and type(value) not in NEVER_OPERANDS and isinstance(value, Operand):
            return True
    return False


def shown(value: Any) -> Any:
    return like(value._array) if isinstance(value, Operand) else value


def check_operand_out(name: str, out: object, dtype: object = None) -> None:
    if not isinstance(out, Operand):
        raise TypeError(
            f"{name}: beside a Tensor or a traced value, out must be one too, not {type(out).__name__}"
        )
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"{name}: out must have dtype {dtype}, not {out.dtype}")


def apply_call(
    operand: Operand,
    operator: Operator[Options],
    inputs: Sequence[object],
    options: Options,
    out: Any,
    prepared: object = None,
) -> Any:
    if out is None:
        return operand._apply(operator, inputs, options, prepared)
    check_operand_out(operator.name, out)
    result = operator.infer(options, *map(shown, inputs))
    if isinstance(result, tuple):
        results = operand._apply(operator, inputs, options)
        out[...] = results[0]
        return out, *results[1:]
    check_operand_out(operator.name, out, result.dtype)
    return out._update(operator, inputs, options, prepared)


def operands(
    function: str, named: Arguments, names: Sequence[str], optional: Sequence[str] = ("weight", "bias")
) -> list[Any]:
    """Take the inputs out of a call's arguments."""
    found = []
    for name in names:
        value = named.pop(name)
        if not (isinstance(value, Operand) or (value is None and name in optional)):
            value = real_array(function, name, value)
        found.append(value)
    return found


def conv_options(convolver: Convolver, plane: Shape = ()) -> ConvOptions:
    (kind, slope), precision = convolver.activation, convolver.effective_precision()
    return ConvOptions(
        convolver.geometry, convolver.nhwc, convolver.algorithm, precision, ACTIVATIONS[kind], slope, plane
    )


def _conv_call(named: Arguments) -> tuple[Sequence[object], ConvOptions]:
    x, weight, bias = operands("conv2d", named, ("x", "weight", "bias"))
    convolver = Convolver.checked("conv2d", shown(weight), shown(bias), **named)
    return (x, weight, bias, None), conv_options(convolver)


def pool_call(name: str, rank: int, named: Arguments) -> tuple[Sequence[object], PoolOptions]:
    (x,), nhwc = operands(name, named, ("x",)), has_channels_last(name, named.pop("channel_axis"), rank + 2)
    key = "count_include_pad"
    include_pad = flag(name, key, named.pop(key)) if key in named else None
    axes = tuple(pooling.pool_axes(name, kernel_shape(name, x.shape, nhwc, rank + 2)[2:], **named))
    return (x,), PoolOptions(axes, nhwc, include_pad)


def _resize_call(named: Arguments) -> tuple[Sequence[object], ResizeOptions]:
    (x,) = operands("resize", named, ("x",))
    return (x,), ResizeOptions(**resize.resize_options(x.shape, **named))


def _norm_call(operator: Operator[NormOptions]) -> Translation:
    return lambda named: (operands(operator.name, named, operator.inputs), NormOptions(**named))


_ROUTES: dict[OnArrays, tuple[Operator, Translation]] = {
    convolution.conv2d: (CONV, _conv_call),
    resize.resize: (RESIZE, _resize_call),
    pooling.max_pool2d: (MAX_POOLS[2], partial(pool_call, "max_pool2d", 2)),
    pooling.avg_pool2d: (AVG_POOLS[2], partial(pool_call, "avg_pool2d", 2)),
    **{norm.function: (operator, _norm_call(operator)) for operator, norm in norms.NORMS.items()},
}


def on_operands(function: OnArrays, named: Arguments) -> Any:
    """What ``function(**named)`` means where some arguments are operands."""
    x = named["x"]
    # The shortcut declines any other kind of operand, so it can do without the search for the leader.
    if isinstance(x, Operand) and (result := x._call(function, named)) is not NotImplemented:
        return result
    operand, named = leader(named.values()), named.copy()
    if operand is not x and (result := operand._call(function, named)) is not NotImplemented:
        return result
    (operator, translate), out = _ROUTES[function], named.pop("out", None)
    return apply_call(operand, operator, *translate(named), out)


def resized_image(image: Any, size: Sequence[int], mode: str, antialias: bool, out: Any) -> Any:
    operand, (image,) = leader((image, out)), operands("resize_image", {"image": image}, ("image",))
    options = ImageResizeOptions(**photos.photo_options(image.shape, image.dtype, size, mode, antialias))
    if mode != "nearest":
        return apply_call(operand, RESIZE_IMAGE, (image,), options, out)
    rows, columns = map(photos.nearest_sources, options.axes)
    if out is None:
        return image[rows[:, None], columns]
    check_operand_out("resize_image", out, image.dtype)
    out._check_update("resize_image", like(image, shape=photos.resized_shape(image.shape, options.axes)))
    out[...] = image[rows[:, None], columns]
    return out


def without_gradient(function: OnArrays, named: Arguments) -> Any:
    """The same for a function that has no operator."""
    return leader(named.values())._unsupported(f"fastnorm.{function.__name__}", function, (), named)


def running_update(named: Arguments) -> Any:
    operand, named = leader(named.values()), named.copy()
    inputs = operands("update_running_stats", named, norms.RUNNING_UPDATE.inputs)
    # Running statistics are a record, so no gradient passes through them.
    inputs = [one.detach() if isinstance(one, Operand) else one for one in inputs]
    return operand._apply(
        norms.RUNNING_UPDATE, inputs, RunningUpdateOptions(named["momentum"], named["count"])
    )
