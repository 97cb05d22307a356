"""What describes an operator, and the placeholders that stand for arrays not yet computed."""

import math
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import Shape, float_type
from fastnorm.arrays.region import placeholder
from fastnorm.launch.elementwise.reductions import total

Options = dict[str, Any]
# For each input: its gradient, a function that computes it if it is wanted, or None.
Gradients = Sequence[Any]
# A value in a StableHLO module. It takes NumPy's syntax; see fastnorm.graph.stablehlo.
Hlo = Any

# An array, or anything that takes NumPy's syntax in its place: a Tensor, a traced value or a placeholder.
# Code that uses only that syntax is checked as if it had arrays.
Traced: TypeAlias = np.ndarray

EVERY_INPUT = range(sys.maxsize)
# Without it, GPUs and TPUs round the factors of a float32 product to 11 or 8 bits.
FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


class Layout(Enum):
    """In which memory order an operator writes its result best."""

    FIRST = auto()  # that of its first input
    LARGEST = auto()  # that of its largest input, or any other at little cost
    CHANNELS = auto()  # with axis 1 innermost or in C order, whatever its input has
    ROWS = auto()  # any that has the last axis innermost
    C_ORDER = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Operator:
    """Inputs are arrays or None, and come in order; options come by name.

    ``run(*inputs)`` gives a new array, a tuple of them or, if `is_view`, a view of its first input. One that
    can update a Tensor also takes ``out``. It is None for what only plans have.
    ``infer(*inputs)`` checks the inputs' shapes and dtypes, and gives placeholders for the results.
    ``gradient(grad, result, *inputs)`` gets placeholders in place of what the operator does not keep.
    Its gradients may have shapes that the inputs were broadcast to.
    ``lower(result, *inputs)`` builds the results from StableHLO values, given the placeholders.
    ``prepare(x, weight, bias)`` gives what `run` takes as ``prepared``, in place of constant weights.
    ``job(queue, *inputs, out)`` queues the Jobs that write the results, which may have any strides. It
    answers NotImplemented, before it queues any, for what it leaves to `run`.
    ``on_lengths(*inputs)`` is `run` for arrays of objects, which are ints and Lengths.
    ``saving(*inputs)`` is `run` for the tape: it also returns what `gradient` takes as ``saved``.
    ``expand(*inputs)`` writes it with other operators, in which form plans and StableHLO have it.

    The other fields are its traits. The passes of a plan ask for these, and name no operator.
    """

    name: str
    run: Any
    infer: Callable[..., Any]
    gradient: Callable[..., Gradients] | None = None
    lower: Callable[..., Any] | None = None
    prepare: Callable[..., Any] | None = None
    job: Callable[..., Any] | None = None
    on_lengths: Callable[..., Any] | None = None
    saving: Callable[..., tuple[Any, Any]] | None = None
    expand: Callable[..., Any] | None = None
    keeps_inputs: bool = False
    keeps_result: bool = False
    term: str | None = None  # it is elementwise, and the machine knows it by this name
    commutes: bool = False
    is_view: bool = False
    moves: bool = False  # values only change places
    joins: bool = False  # its inputs lie side by side in the result, along ``axis``
    overwrites: Container[int] = ()  # `out` may be one of these inputs, if that has the result's shape
    casts: bool = False  # `out` may have another dtype of the same kind
    takes_epilogue: bool = False
    has_bodies: bool = False  # graphs in ``bodies``
    layout: Layout | Callable[[Options], Layout] = Layout.FIRST
    strided: bool = False  # as quick with gaps between the runs of its innermost axis

    def __repr__(self) -> str:
        return self.name


def like(array: Any, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> Any:
    return placeholder(array.shape if shape is None else shape, array.dtype if dtype is None else dtype)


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
    return total(grad, axes).reshape(shape)
