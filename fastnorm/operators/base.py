"""What describes an operator, and the placeholders that stand for arrays not yet computed."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import cache
from typing import Any, Generic, NoReturn, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import Shape, float_type
from fastnorm.arrays.broadcasting import padded
from fastnorm.arrays.region import placeholder
from fastnorm.executor.queue import Array
from fastnorm.launch.elementwise.reductions import total

# Options are a class of operators/options.py, or None.
Options = TypeVar("Options")
_Taken = TypeVar("_Taken", contravariant=True)
_Result = TypeVar("_Result", covariant=True)
# Each input has its gradient, a function that computes it if it is wanted, or None.
Gradients = Sequence[Any]

# This is an array, or whatever takes NumPy's syntax in its place: a Tensor, a traced value or a placeholder.
# Code that uses only that syntax is checked as if it had arrays.
Traced: TypeAlias = np.ndarray
# This is a StableHLO value, as NumPy's functions take and return it. `builder` gives its other methods.
Hlo: TypeAlias = Traced

EVERY_INPUT = "*"
# Without it, GPUs and TPUs round the factors of a float32 product to 11 or 8 bits.
FULL_PRECISION = "[#stablehlo<precision HIGHEST>, #stablehlo<precision HIGHEST>]"


class Layout(Enum):
    """A layout is the memory order in which an operator writes its result fastest."""

    FIRST = auto()  # that of its first input
    LARGEST = auto()  # that of its largest input, or any other at little cost
    CHANNELS = auto()  # with axis 1 innermost or in C order, whatever its input has
    ROWS = auto()  # any that has the last axis innermost
    C_ORDER = auto()


class Typed(Protocol):
    """Anything with a shape and a dtype, such as an array or a traced value."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


class HloBuilder(Protocol):
    """The methods by which a StableHLO value adds to its module. fastnorm.graph.stablehlo implements them."""

    known: np.ndarray | None  # the values of a constant

    @overload
    def emit(self, instruction: str, results: Typed, *operands: Hlo, **attributes: object) -> Hlo: ...
    @overload
    def emit(
        self, instruction: str, results: tuple[Typed, ...], *operands: Hlo, **attributes: object
    ) -> tuple[Hlo, ...]: ...
    def constant(self, number: float) -> Hlo: ...


def builder(x: Hlo) -> HloBuilder:
    return cast(HloBuilder, x)


class Function(Protocol[_Taken, _Result]):
    """An operator's function takes the options, and then arguments that differ between operators."""

    def __call__(self, options: _Taken, /, *arguments: Any, **keywords: Any) -> _Result: ...


def only_in_plans(*_: object, **__: object) -> NoReturn:
    """Stands in as the `run` of an operator that only its `job` computes."""
    raise TypeError("only a plan can compute this operator")


@dataclass(frozen=True, eq=False, repr=False)
class Operator(Generic[Options]):
    """An operator is a set of functions and traits.

    Each function takes the options first. Inputs are arrays or None, in the order that `inputs` names.

    ``run(options, *inputs)`` gives a new array, a tuple of them or, if `is_view`, a view of its first
    input. One that can update a Tensor also takes ``out``.
    ``infer(options, *inputs)`` checks the inputs' shapes and dtypes, and gives placeholders for the results.
    ``gradient(options, grad, result, *inputs)`` gets placeholders in place of what the operator does not
    keep. Its gradients may have shapes that the inputs were broadcast to.
    ``lower(options, result, *inputs)`` builds the results from StableHLO values, given the placeholders.
    ``prepare(options, x, *weights)`` packs the constant inputs that `packs` names.
    ``job(options, queue, *inputs, out)`` queues the Jobs that write the results, which may have any
    strides. It answers NotImplemented, before it queues any, for what it leaves to `run`. What a plan adds
    comes by keyword: ``prepared``, ``epilogue``, ``bodies`` and ``placed``. `run` takes ``prepared`` too.
    ``on_lengths(options, *inputs)`` is `run` for arrays of objects, which are ints and Lengths.
    ``in_numpy(options, *inputs)`` gives NumPy's bits where `run` may not. An exact plan owes arrays those.
    ``saving(options, *inputs)`` is `run` for the tape: it also returns what `gradient` takes as ``saved``.
    ``expand(options, *inputs)`` decomposes the operator into others, for plans and StableHLO.

    The other fields are the operator's traits. The name is only for messages and explanations.
    """

    name: str
    run: Function[Options, Any]
    infer: Function[Options, Any]
    gradient: Function[Options, Gradients] | None = None
    lower: Function[Options, Hlo | tuple[Hlo, ...]] | None = None
    prepare: Function[Options, object] | None = None
    job: Function[Options, object] | None = None
    on_lengths: Function[Options, object] | None = None
    in_numpy: Function[Options, np.ndarray] | None = None
    saving: Function[Options, tuple[Array, object]] | None = None
    expand: Function[Options, Traced] | None = None
    inputs: tuple[str, ...] = ("x",)  # a last name with a star stands for any number
    packs: tuple[str, ...] = ("weight", "bias")
    # Given what `prepare` made, it returns functions that write packed inputs after the first again, by name.
    unpackers: Callable[..., dict[str, Callable[[np.ndarray], None]]] | None = None
    variant_of: Operator[Options] | None = None  # a pattern that names that operator finds this one too
    keeps_inputs: bool = False
    keeps_result: bool = False
    replays_gradient: bool = False  # `gradient` only launches Jobs, so the call cache can stand in for it
    term: str | None = None  # it is elementwise, and the machine knows it by this name
    commutes: bool = False
    is_view: bool = False
    moves: bool = False  # values only change places
    joins: bool = False  # its inputs lie side by side in the result, along ``axis``
    overwrites: str | None = None  # `out` may be this input, or any, if that has the result's shape
    casts: bool = False  # `out` may have another dtype of the same kind
    takes_epilogue: bool = False
    takes_activation: bool = False  # its options are `Activated`
    has_bodies: bool = False  # `infer` gets their results as ``bodies``
    layout: Layout | Callable[[Options], Layout] = Layout.FIRST
    strided: bool = False  # it is as quick when its rows are not adjacent

    # These follow from the fields above.
    family: Operator[Options] = field(init=False)
    runs_eagerly: bool = field(init=False)
    overwritable: Container[int] = field(init=False)  # the indices of the inputs that it `overwrites`

    def __post_init__(self) -> None:
        indices: Container[int] = range(sys.maxsize)
        if self.overwrites != EVERY_INPUT:
            indices = (self.inputs.index(self.overwrites),) if self.overwrites else ()
        object.__setattr__(self, "overwritable", indices)
        object.__setattr__(self, "family", self.variant_of or self)
        object.__setattr__(self, "runs_eagerly", self.run is not only_in_plans)

    def __repr__(self) -> str:
        return self.name


class _Applier(Protocol):
    def _apply(self, operator: Operator[Options], inputs: Sequence[object], options: Options) -> Any: ...


def applier(x: Traced) -> _Applier:
    """Returns a value that is known to be an operand, typed so that it can apply an operator."""
    return cast(_Applier, x)


@cache
def with_numpys_bits(operator: Operator[Options]) -> Operator[Options]:
    assert operator.in_numpy is not None
    return replace(operator, run=operator.in_numpy, in_numpy=None, variant_of=operator.family)


def like(array: Typed, dtype: DTypeLike | None = None, shape: Sequence[int] | None = None) -> np.ndarray:
    return placeholder(array.shape if shape is None else shape, array.dtype if dtype is None else dtype)


def float_like(array: np.ndarray) -> np.ndarray:
    return placeholder(array.shape, float_type(array.dtype))


def reduced_shape(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def other_axes(rank: int, axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(axis for axis in range(rank) if axis not in axes)


def count_over(shape: Shape, axes: Sequence[int]) -> int:
    return math.prod(shape[axis] for axis in axes)


def along(parameter: Traced, axes: Sequence[int], shape: Shape) -> Traced:
    """Reshapes a parameter of the `axes` of `shape` to broadcast against that shape."""
    return parameter.reshape(reduced_shape(shape, other_axes(len(shape), axes)))


def wide(array: np.ndarray) -> np.ndarray:
    """Converts half floats to float32, since their own sums stall and float16 cannot hold a large count."""
    return array.astype(np.float32) if array.itemsize == 2 else array


def sum_to_shape(grad: np.ndarray, shape: Shape) -> np.ndarray:
    """Sums a gradient over the axes along which its input was broadcast."""
    if grad.shape == shape:
        return grad
    lengths = padded(shape, grad.ndim)
    axes = tuple(axis for axis in range(-grad.ndim, 0) if lengths[axis] == 1 != grad.shape[axis])
    return total(grad, axes).reshape(shape)
