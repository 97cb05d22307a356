"""What describes an operator, and the placeholders that stand for arrays not yet computed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import Shape, float_type

Options = dict[str, Any]
# For each input: its gradient, a function that computes it if it is wanted, or None.
Gradients = Sequence[Any]
# A value in a StableHLO module. It takes NumPy's syntax; see fastnorm.graph.stablehlo.
Hlo = Any

# Without it, GPUs and TPUs round the factors of a float32 product to 11 or 8 bits.
FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"

_ZERO = bytes(16)


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """Inputs are arrays or None, and come in order; options come by name.

    ``run(*inputs, out=None)`` gives a new array, a tuple of them or, if `is_view`, a view of its first input.
    ``infer(*inputs)`` checks the inputs' shapes and dtypes, and gives placeholders for the results.
    ``gradient(grad, result, *inputs)`` gets placeholders in place of what the operator does not keep.
    Its gradients may have shapes that the inputs were broadcast to.
    ``lower(result, *inputs)`` builds the results from StableHLO values, given the placeholders.
    ``prepare(x, weight, bias)`` gives what `run` takes as ``prepared``, in place of constant weights.
    ``job(queue, *inputs, out)`` queues the Jobs that write the results, which may have any strides. It
    answers NotImplemented, before it queues any, for what it leaves to `run`.
    """

    name: str
    run: Callable[..., Any]
    infer: Callable[..., Any]
    gradient: Callable[..., Gradients] | None = None
    lower: Callable[..., Any] | None = None
    prepare: Callable[..., Any] | None = None
    job: Callable[..., Any] | None = None
    keeps_inputs: bool = False
    keeps_result: bool = False
    is_view: bool = False
    in_place: bool = False  # `out` may be an input of the result's shape, at no cost
    casts: bool = False  # `out` may have another dtype of the same kind

    def __repr__(self) -> str:
        return self.name


def placeholder(shape: Sequence[int], dtype: DTypeLike) -> np.ndarray:
    """Read-only zeros that take no memory."""
    return np.ndarray(shape, dtype, _ZERO, 0, (0,) * len(shape))


def like(array: np.ndarray) -> np.ndarray:
    return placeholder(array.shape, array.dtype)


def float_like(array: np.ndarray) -> np.ndarray:
    return placeholder(array.shape, float_type(array.dtype))


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def other_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def count_over(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def along(parameter: Any, axes: Sequence[int], shape: Shape) -> Any:
    """A parameter of the `axes` of `shape`, reshaped to broadcast against it."""
    return parameter.reshape(reduced_shape(shape, other_axes(len(shape), axes)))


def wide(array: np.ndarray) -> np.ndarray:
    """Half floats as float32: their own sums stall, and float16 cannot hold a large count."""
    return array.astype(np.float32) if array.itemsize == 2 else array


def sum_to_shape(grad: np.ndarray, shape: Shape) -> np.ndarray:
    """Undo broadcasting."""
    if grad.shape == shape:
        return grad
    padded = (1,) * (grad.ndim - len(shape)) + shape
    axes = tuple(axis for axis in range(-grad.ndim, 0) if padded[axis] == 1 != grad.shape[axis])
    return np.reshape(np.sum(grad, axes, np.float32 if grad.itemsize == 2 else None), shape)
