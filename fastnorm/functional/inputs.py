"""Arguments and results of the functions that treat arrays, Tensors and traced values alike."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, Shape
from fastnorm.arrays.memory import check_out
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.operand.calls import array_of, as_input, call, operand_out
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Operator, Traced, like
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import CastOptions, ConvOptions, PoolOptions

_Windowed = TypeVar("_Windowed", ConvOptions, PoolOptions)


def operand(function: str, name: str, value: object) -> Traced:
    """Returns an operand as it is, and anything else as an aligned array in the CPU's byte order."""
    if type(value) is np.ndarray and value.dtype in COMPUTE_TYPES and value.flags.aligned:
        return value
    array = as_input(function, name, value)
    if isinstance(value, Operand) or (array.dtype.isnative and array.flags.aligned):
        return array
    return array.astype(array.dtype.newbyteorder("="))


def check_broadcast(function: str, name: str, value: Traced, shape: Shape) -> None:
    if value.ndim > len(shape) or any(a not in (1, b) for a, b in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"{function}: {name} must broadcast to shape {shape}, not have shape {value.shape}")


def delivered(function: str, result: Traced, out: Operand | np.ndarray | None) -> Any:
    """Moves a result into `out`. Without one, an array that has no axes becomes a scalar, as in NumPy."""
    is_array = isinstance(result, np.ndarray | np.generic)
    if out is None:
        return result[()] if is_array and not result.ndim else result
    if is_array and not isinstance(out, Operand):
        check_out(function, out, result.shape, result.dtype)
        return deliver(NOW, result, out)
    target = operand_out(function, out)
    if target.shape != result.shape or target.dtype != result.dtype:
        check_out(function, like(target._array), result.shape, result.dtype)
    return target._update(CAST, (result,), CastOptions(target.dtype))


def call_on_signals(
    operator: Operator[_Windowed],
    x: Traced,
    weights: Sequence[object],
    options: _Windowed,
    out: Operand | np.ndarray | None,
    prepared: object = None,
) -> Any:
    """Like `call`, where `x` and `out` lack the axis of rows that the operator takes."""
    before: tuple[slice, ...] = (slice(None),) * (1 if options.nhwc else 2)
    with_rows, without_rows = (*before, None), (*before, 0)
    inputs = x[with_rows], *weights
    if out is None:
        return call(operator, inputs, options, None, prepared)[without_rows]
    result = operator.infer(options, *map(array_of, inputs))[without_rows]
    if not isinstance(out, Operand):
        check_out(operator.name, out, result.shape, result.dtype)
        call(operator, inputs, options, out[with_rows], prepared)
    elif out.shape != result.shape:
        raise ValueError(f"{operator.name}: out must have shape {result.shape}, not {out.shape}")
    else:
        # A view of a Tensor is a value of its own.
        out[...] = call(operator, inputs, options, out[with_rows], prepared)[without_rows]
    return out
