"""Convolution and pooling with any number of spatial axes, on arrays, Tensors and traced values."""

from typing import Any, TypeVar

from fastnorm.arrays.memory import check_out
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.images import kernel_shape
from fastnorm.launch.pool.pooling import unpooled
from fastnorm.operand.calls import apply_call, conv_options, operands, pool_call, shown
from fastnorm.operand.dispatch import Arguments, leader
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED
from fastnorm.operators.options import ConvOptions, PoolOptions

_Windowed = TypeVar("_Windowed", ConvOptions, PoolOptions)


def _applied(
    operator: Operator[Options], inputs: list[Any], options: Options, out: Any, prepared: object
) -> Any:
    if (operand := leader([*inputs, out])) is None:
        if prepared is None:
            return operator.run(options, *inputs, out=out)
        return operator.run(options, *inputs, out=out, prepared=prepared)
    return apply_call(operand, operator, inputs, options, out, prepared)


def _at_rank(
    operator: Operator[_Windowed],
    rank: int,
    inputs: list[Any],
    options: _Windowed,
    out: Any,
    prepared: object = None,
) -> Any:
    """For a rank of 1, the first input and `out` lack the axis of rows that the operator takes."""
    if rank > 1:
        return _applied(operator, inputs, options, out, prepared)
    before: tuple[slice, ...] = (slice(None),) * (1 if options.nhwc else 2)
    x, *weights = inputs
    inputs = [x[(*before, None)], *weights]
    if out is None:
        return _applied(operator, inputs, options, None, prepared)[(*before, 0)]
    result = operator.infer(options, *map(shown, inputs))[(*before, 0)]
    if not isinstance(out, Operand):
        check_out(operator.name, out, result.shape, result.dtype)
        _applied(operator, inputs, options, out[(*before, None)], prepared)
    elif out.shape != result.shape:
        raise ValueError(f"{operator.name}: out must have shape {result.shape}, not {out.shape}")
    else:
        # A view of a Tensor is a value of its own.
        out[...] = _applied(operator, inputs, options, out[(*before, None)], prepared)[(*before, 0)]
    return out


def convolved(
    rank: int,
    transposes: bool,
    convolver: Convolver,
    x: Any,
    weight: Any,
    bias: Any,
    out: Any = None,
    prepared: object = None,
) -> Any:
    shape = kernel_shape(convolver.function, x.shape, convolver.nhwc, rank + 2)
    inputs = [x, weight[:, :, None] if rank == 1 else weight, bias]
    if not transposes:
        return _at_rank(CONVOLUTIONS[rank], rank, [*inputs, None], conv_options(convolver), out, prepared)
    shape = (*shape[:2], 1, shape[2]) if rank == 1 else shape
    options = conv_options(convolver, convolver.geometry.spread_to(convolver.function, shape))
    return _at_rank(TRANSPOSED[rank], rank, inputs, options, out, prepared)


def convolution(rank: int, named: Arguments) -> Any:
    """A public function's call. The transposed ones have an ``output_padding``."""
    named, transposes = named.copy(), "output_padding" in named
    name, out = (TRANSPOSED if transposes else CONVOLUTIONS)[rank].name, named.pop("out")
    x, weight, bias = operands(name, named, ("x", "weight", "bias"))
    convolver = Convolver.checked(name, shown(weight), shown(bias), rank=rank, **named)
    return convolved(rank, transposes, convolver, x, weight, bias, out)


def pooling(operators: dict[int, Operator[PoolOptions]], rank: int, named: Arguments) -> Any:
    named = named.copy()
    out = named.pop("out")
    inputs, options = pool_call(operators[rank].name, rank, named)
    if rank == 1:
        options = PoolOptions((unpooled(1), *options.axes), options.nhwc, options.count_include_pad)
    return _at_rank(operators[rank], rank, list(inputs), options, out)
