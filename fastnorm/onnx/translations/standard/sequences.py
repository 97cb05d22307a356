"""A sequence of tensors is a Python list, so a plan holds for one length of it at a time."""

import itertools
import math
from typing import TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.graph.trace import Tracer
from fastnorm.graph.translating import require
from fastnorm.onnx.translations.table import Context, listed, translates
from fastnorm.operators.base import Traced

_LONGEST = 1 << 12
_Tensor = TypeVar("_Tensor", Traced, Tracer)


class _Stacks(list[Traced]):
    """This sequence holds its tensors in stacks, whose lengths may be free."""


def _require_few(count: int) -> None:
    require(count <= _LONGEST, f"a sequence of more than {_LONGEST} tensors is not supported")


def elements(sequence: list[_Tensor]) -> list[_Tensor]:
    require(isinstance(sequence, list), "it needs a sequence, not a tensor")
    if not isinstance(sequence, _Stacks):
        return sequence
    _require_few(sum(stack.shape[0] for stack in sequence))
    return [stack[row, ...] for stack in sequence for row in range(stack.shape[0])]


def _stacks(sequence: list[Traced]) -> list[Traced]:
    return sequence if isinstance(sequence, _Stacks) else [tensor[None] for tensor in elements(sequence)]


def _index(count: int, position: Traced | None, last: int) -> int:
    index = last if position is None else int(position.item())
    if not -count <= index <= last or last < 0:
        raise IndexError(f"position {index} is out of range for a sequence of {count}")
    return index + count if index < 0 else index


translates("SequenceEmpty", keeps_type=False)(lambda _, *, dtype=1: [])
translates("SequenceConstruct", keeps_type=False)(lambda _, *parts: list(parts))
translates("SequenceLength", keeps_type=False)(
    lambda context, sequence: context.number(sum(stack.shape[0] for stack in _stacks(sequence)))
)


@translates("SequenceAt", keeps_type=False)
def _at(_: Context, sequence: list[Traced], position: Traced) -> Traced:
    if isinstance(sequence, _Stacks) and len(sequence) == 1:
        return sequence[0][position.reshape(())]
    parts = elements(sequence)
    return parts[_index(len(parts), position, len(parts) - 1)]


@translates("ConcatFromSequence", keeps_type=False)
def _concat(_: Context, sequence: list[Traced], *, axis: int, new_axis: int = 0) -> Traced:
    require(stacks := _stacks(sequence), "the sequence is empty")
    axis = normalize_axis_index(axis, stacks[0].ndim - (not new_axis))
    parts = [np.moveaxis(stack, 0, axis) for stack in stacks]
    if not new_axis:
        parts = [
            stack.reshape(
                *stack.shape[:axis], math.prod(stack.shape[axis : axis + 2]), *stack.shape[axis + 2 :]
            )
            for stack in parts
        ]
    return np.concatenate(parts, axis)


# No file may have `stacked`. It marks the rows that a Loop has appended.
@translates("SequenceInsert", keeps_type=False)
def _insert(
    _: Context, sequence: list[Traced], x: Traced, position: Traced | None = None, *, stacked: int = 0
) -> list[Traced]:
    if stacked:
        return _Stacks([*_stacks(sequence), x]) if x.shape[0] else sequence
    parts = elements(sequence)
    index = _index(len(parts), position, len(parts))
    return [*parts[:index], x, *parts[index:]]


@translates("SequenceErase", keeps_type=False)
def _erase(_: Context, sequence: list[Traced], position: Traced | None = None) -> list[Traced]:
    parts = elements(sequence)
    index = _index(len(parts), position, len(parts) - 1)
    return parts[:index] + parts[index + 1 :]


@translates("SplitToSequence", keeps_type=False)
def _split(
    _: Context, x: Traced, split: Traced | None = None, *, axis: int = 0, keepdims: int = 1
) -> list[Traced]:
    length, sizes = x.shape[normalize_axis_index(axis, x.ndim)], [1] if split is None else listed(split)
    # The standard would ignore keepdims beside a split of 1, but PyTorch and ONNX Runtime do not.
    is_even = split is None or not split.ndim
    if is_even and sizes == [1] and length:
        return _Stacks(
            [np.moveaxis(np.expand_dims(x, axis % x.ndim + 1) if keepdims else x, axis % x.ndim, 0)]
        )
    if is_even:
        require(sizes[0] > 0, f"the length of a part must be positive, not {sizes[0]}")
        count = int(-(-length // sizes[0]))
        _require_few(count)
        sizes = sizes * (count - 1) + [length - sizes[0] * (count - 1)] * bool(count)
    require(
        sum(sizes) == length and min([0, *sizes]) == 0,
        f"parts of {sizes} do not make up a length of {length}",
    )
    return np.split(x, list(itertools.accumulate(sizes))[:-1], axis)[: len(sizes)]
