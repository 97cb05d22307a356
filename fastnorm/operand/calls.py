"""The front door: a public function checks its options, and hands its inputs to an operator."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, real_array
from fastnorm.operand.dispatch import leader
from fastnorm.operand.syntax import Operand
from fastnorm.operators.base import Operator, Options, Traced, like


def as_input(function: str, name: str, value: object) -> Traced:
    """Returns an operand as it is, and anything else as an array of real numbers."""
    if type(value) is np.ndarray:
        return value if value.dtype in COMPUTE_TYPES else real_array(function, name, value)
    if isinstance(value, Operand):
        return cast(Traced, value)
    return real_array(function, name, cast(ArrayLike, value))


def array_of(value: object) -> np.ndarray:
    """Returns a Tensor's own array, a placeholder for a traced value, and anything else as it is."""
    if isinstance(value, Operand):
        return like(value._array) if value._priority else value._array
    return cast(np.ndarray, value)


def operand_out(function: str, out: object, dtype: np.dtype | None = None) -> Operand:
    """Checks the `out` of a call that has a Tensor or a traced value among its arguments."""
    if not isinstance(out, Operand):
        raise TypeError(
            f"{function}: beside a Tensor or a traced value, out must be one too, not {type(out).__name__}"
        )
    if dtype is not None and dtype != out.dtype:
        raise TypeError(f"{function}: out must have dtype {dtype}, not {out.dtype}")
    return out


def call(
    operator: Operator[Options],
    inputs: Sequence[object],
    options: Options,
    out: object = None,
    prepared: object = None,
) -> Any:
    """Applies an operator to arrays, Tensors or traced values. Its first result goes to `out`, if given.

    Where no argument is an operand, the inputs reach the operator's `run` as they are.
    """
    operand = leader(inputs if out is None else (*inputs, out))
    if operand is None:
        if prepared is not None:
            return operator.run(options, *inputs, out=out, prepared=prepared)
        return operator.run(options, *inputs) if out is None else operator.run(options, *inputs, out=out)
    names = operator.inputs
    inputs = [
        None if value is None and place else as_input(operator.name, names[min(place, len(names) - 1)], value)
        for place, value in enumerate(inputs)
    ]
    if out is None:
        return operand._apply(operator, inputs, options, prepared)
    target = operand_out(operator.name, out)
    # Floats that an operator may overwrite have the shape and dtype of its result.
    if not (target is inputs[0] and 0 in operator.overwritable and target.dtype in COMPUTE_TYPES):
        result = operator.infer(options, *map(array_of, inputs))
        if isinstance(result, tuple):
            first, *others = operand._apply(operator, inputs, options)
            target[...] = first
            return target, *others
        operand_out(operator.name, target, result.dtype)
    return target._update(operator, inputs, options, prepared)
