"""Convolution and pooling with any number of spatial axes, on arrays, Tensors and traced values."""

from typing import Any

from fastnorm.arrays.memory import check_out
from fastnorm.launch.conv.convolver import Convolver
from fastnorm.launch.images import kernel_shape
from fastnorm.launch.pool.pooling import unpooled
from fastnorm.operand.calls import apply_call, conv_options, operands, pool_call, shown
from fastnorm.operand.dispatch import leader
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Operator, Options
from fastnorm.operators.convolutions import CONVOLUTIONS, TRANSPOSED


def _applied(operator: Operator, inputs: list[Any], options: Options, out: Any) -> Any:
    if (operand := leader([*inputs, out])) is None:
        return operator.run(*inputs, **options, out=out)
    return apply_call(operand, operator, inputs, options, out)


def _at_rank(operator: Operator, rank: int, inputs: list[Any], options: Options, out: Any) -> Any:
    """For a rank of 1, the first input and `out` lack the axis of rows that the operator takes."""
    if rank > 1:
        return _applied(operator, inputs, options, out)
    before = (slice(None),) * (1 if options["nhwc"] else 2)
    inputs = [inputs[0][(*before, None)], *inputs[1:]]
    if out is None:
        return _applied(operator, inputs, options, None)[(*before, 0)]
    result = operator.infer(*map(shown, inputs), **options)[(*before, 0)]
    if not isinstance(out, Operand):
        check_out(operator.name, out, result.shape, result.dtype)
        _applied(operator, inputs, options, out[(*before, None)])
    elif out.shape != result.shape:
        raise ValueError(f"{operator.name}: out must have shape {result.shape}, not {out.shape}")
    else:
        # A view of a Tensor is a value of its own.
        out[...] = _applied(operator, inputs, options, out[(*before, None)])[(*before, 0)]
    return out


def convolved(
    rank: int,
    transposes: bool,
    convolver: Convolver,
    x: Any,
    weight: Any,
    bias: Any,
    out: Any = None,
    **more: Any,
) -> Any:
    shape = kernel_shape(convolver.function, x.shape, convolver.nhwc, rank + 2)
    inputs, options = [x, weight[:, :, None] if rank == 1 else weight, bias], conv_options(convolver) | more
    if not transposes:
        return _at_rank(CONVOLUTIONS[rank], rank, [*inputs, None], options, out)
    shape = (*shape[:2], 1, shape[2]) if rank == 1 else shape
    options["plane"] = convolver.geometry.spread_to(convolver.function, shape)
    return _at_rank(TRANSPOSED[rank], rank, inputs, options, out)


def convolution(rank: int, named: Options) -> Any:
    """A public function's call. The transposed ones have an ``output_padding``."""
    named, transposes = named.copy(), "output_padding" in named
    name, out = (TRANSPOSED if transposes else CONVOLUTIONS)[rank].name, named.pop("out")
    x, weight, bias = operands(name, named, ("x", "weight", "bias"))
    convolver = Convolver.checked(name, shown(weight), shown(bias), rank=rank, **named)
    return convolved(rank, transposes, convolver, x, weight, bias, out)


def pooling(operators: dict[int, Operator], rank: int, named: Options) -> Any:
    named = named.copy()
    out = named.pop("out")
    inputs, options = pool_call(operators[rank].name, rank, named)
    if rank == 1:
        options["axes"] = unpooled(1), *options["axes"]
    return _at_rank(operators[rank], rank, list(inputs), options, out)
