"""Arguments and results of the functions that treat arrays, Tensors and traced values alike."""

from typing import Any

from fastnorm.arrays.arguments import Shape, real_array
from fastnorm.arrays.memory import check_out
from fastnorm.executor.queue import NOW
from fastnorm.launch.elementwise.copies import deliver
from fastnorm.operand.calls import check_operand_out
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import like
from fastnorm.operators.elementwise import CAST
from fastnorm.operators.options import CastOptions


def operand(function: str, name: str, value: Any) -> Any:
    """An operand, or else an aligned array in the CPU's byte order."""
    if isinstance(value, Operand):
        return value
    array = real_array(function, name, value)
    return (
        array if array.dtype.isnative and array.flags.aligned else array.astype(array.dtype.newbyteorder("="))
    )


def check_broadcast(function: str, name: str, value: Any, shape: Shape) -> None:
    if value.ndim > len(shape) or any(a not in (1, b) for a, b in zip(value.shape[::-1], shape[::-1])):
        raise ValueError(f"{function}: {name} must broadcast to shape {shape}, not have shape {value.shape}")


def delivered(function: str, result: Any, out: Any) -> Any:
    """Without `out`, an array that has no axes becomes a scalar, as in NumPy."""
    if out is None:
        return result if result.ndim or isinstance(result, Operand) else result[()]
    if isinstance(out, Operand):
        if out.shape != result.shape or out.dtype != result.dtype:
            check_out(function, like(out), result.shape, result.dtype)
        return out._update(CAST, (result,), CastOptions(out.dtype))
    if isinstance(result, Operand):
        check_operand_out(function, out)
    check_out(function, out, result.shape, result.dtype)
    return deliver(NOW, result, out)
