"""Sequences of tensors. Each is a Python list, so a plan holds for one length of it."""

import itertools
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fastnorm.onnx.translations.table import Context, listed, require, translates

_LONGEST = 1 << 12


def _place(sequence: list[Any], position: Any, last: int) -> int:
    place = last if position is None else int(position.item())
    if not -len(sequence) <= place <= last or last < 0:
        raise IndexError(f"position {place} is out of range for a sequence of {len(sequence)}")
    return place + len(sequence) if place < 0 else place


translates("SequenceEmpty", keeps_type=False)(lambda _, *, dtype=1: [])
translates("SequenceConstruct", keeps_type=False)(lambda _, *parts: list(parts))
translates("SequenceLength", keeps_type=False)(lambda context, sequence: context.number(len(sequence)))
translates("SequenceAt", keeps_type=False)(
    lambda _, sequence, position: sequence[_place(sequence, position, len(sequence) - 1)]
)
translates("ConcatFromSequence", keeps_type=False)(
    lambda _, sequence, *, axis, new_axis=0: (np.stack if new_axis else np.concatenate)(sequence, axis)
)


@translates("SequenceInsert", keeps_type=False)
def _insert(_: Context, sequence: list[Any], x: Any, position: Any = None) -> Any:
    place = _place(sequence, position, len(sequence))
    return [*sequence[:place], x, *sequence[place:]]


@translates("SequenceErase", keeps_type=False)
def _erase(_: Context, sequence: list[Any], position: Any = None) -> Any:
    place = _place(sequence, position, len(sequence) - 1)
    return sequence[:place] + sequence[place + 1 :]


@translates("SplitToSequence", keeps_type=False)
def _split(_: Context, x: Any, split: Any = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    length, sizes = x.shape[normalize_axis_index(axis, x.ndim)], [1] if split is None else listed(split)
    if split is None or not split.ndim:
        require(sizes[0] > 0, f"the length of a part must be positive, not {sizes[0]}")
        count = int(-(-length // sizes[0]))
        require(count <= _LONGEST, f"a sequence of more than {_LONGEST} tensors is not supported")
        sizes = sizes * (count - 1) + [length - sizes[0] * (count - 1)] * bool(count)
    require(
        sum(sizes) == length and min([0, *sizes]) == 0,
        f"parts of {sizes} do not make up a length of {length}",
    )
    parts = np.split(x, list(itertools.accumulate(sizes))[:-1], axis)[: len(sizes)]
    return parts if keepdims or split is not None else [one.squeeze(axis) for one in parts]
