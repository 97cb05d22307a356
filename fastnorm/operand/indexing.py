"""NumPy's indexing, in terms of slices, transposes and gathers."""

import operator
from types import EllipsisType
from typing import Any

import numpy as np

from fastnorm.arrays.lengths import Length
from fastnorm.operand.dispatch import Dispatcher
from fastnorm.operators.base import Traced
from fastnorm.operators.options import GatherOptions, Key, KeyOptions
from fastnorm.operators.shapes import GATHER, SLICE


def _is_basic(part: object) -> bool:
    return (
        part is None
        or part is Ellipsis
        or (isinstance(part, int | np.integer | slice) and type(part) is not bool)
        or (hasattr(part, "__index__") and not hasattr(part, "dtype") and type(part) is not bool)
    )


def _plain(part: Any) -> object:
    """Converts a basic index to Python's integers, which cannot change afterwards."""
    if isinstance(part, slice):
        return slice(*map(_plain, (part.start, part.stop, part.step)))
    return part if part is None or part is Ellipsis or type(part) is Length else operator.index(part)


def _index_array(part: Any) -> Traced:
    if not hasattr(part, "_apply"):
        typed, part = isinstance(part, np.ndarray), np.asarray(part)
        part = part if part.size or typed or part.dtype == bool else part.astype(np.intp)
    if part.dtype.kind not in "biu":
        raise IndexError(f"an index array must hold integers or bools, not {part.dtype}")
    return part


def _parts(key: object) -> list[Any]:
    parts = [
        _plain(part) if _is_basic(part) else _index_array(part)
        for part in (key if isinstance(key, tuple) else [key])
    ]
    return parts if any(part is Ellipsis for part in parts) else [*parts, Ellipsis]


def fixed_key(key: object) -> Key:
    """Returns a copy of the key with plain arrays in it."""
    parts = tuple(part if _is_basic(part) else np.array(part) for part in _parts(key))
    # With an Ellipsis after it, NumPy would turn a mask into arrays of indices.
    return parts[:1] if isinstance(parts[0], np.ndarray) and not isinstance(key, tuple) else parts


def _axes_taken(part: Any) -> int:
    if part is None or part is Ellipsis:
        return 0
    return 1 if _is_basic(part) or part.dtype.kind != "b" else part.ndim


def subscript(x: Dispatcher, key: object) -> Any:
    if type(key) is int:
        return x._apply(SLICE, (x,), KeyOptions((key, Ellipsis)))
    parts = _parts(key)
    if all(map(_is_basic, parts)):
        return x._apply(SLICE, (x,), KeyOptions(tuple(parts)))
    # Beside an array, an integer counts as one too.
    advanced = [place for place, part in enumerate(parts) if isinstance(part, int) or not _is_basic(part)]
    basic: list[int | slice | EllipsisType | None] = []
    axes: list[int] = []
    indices: list[Traced] = []
    masked: dict[int, int] = {}
    rank = 0
    for place, part in enumerate(parts):
        if place not in advanced:
            basic.append(part)
            rank += x.ndim - sum(map(_axes_taken, parts)) if part is Ellipsis else 1
            continue
        found = [np.asarray(part) if isinstance(part, int) else part]
        if found[0].dtype.kind == "b":
            mask = np.atleast_1d(np.asarray(part))
            found, masked = list(mask.nonzero()), masked | dict(enumerate(mask.shape, rank))
        basic += [slice(None)] * len(found) if _axes_taken(part) else [None]
        axes += range(rank, rank + len(found))
        indices += found
        rank += len(found)
    sliced = x._apply(SLICE, (x,), KeyOptions(tuple(basic)))
    if any(sliced.shape[axis] != length for axis, length in masked.items()):
        raise IndexError(f"a boolean index does not match the shape {x.shape}")
    sliced = sliced.transpose(*axes, *(axis for axis in range(rank) if axis not in axes))
    taken = x._apply(GATHER, (sliced, *indices), GatherOptions())
    if advanced[-1] - advanced[0] >= len(advanced):
        return taken
    # Adjacent index arrays keep their place among the axes.
    count = taken.ndim - (rank - len(axes))
    return np.moveaxis(taken, range(count), range(axes[0], axes[0] + count))
