"""An array that a plan will have: its lengths may be free, and its memory is not there yet."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm.arrays.lengths import is_free, same

Shape = tuple[Any, ...]
_ZERO = bytes(16)


class NeedsCopy(Exception):
    """No strides give the reshaped Region."""


def _is_one(length: Any) -> bool:
    return type(length) is int and length == 1


def broadcast_shapes(*shapes: Sequence[Any]) -> Shape:
    found: list[Any] = []
    for shape in shapes:
        found = [1] * (len(shape) - len(found)) + found
        for axis, length in enumerate(shape, len(found) - len(shape)):
            if (
                _is_one(length)
                or length is found[axis]
                or (not _is_one(found[axis]) and same(length, found[axis]))
            ):
                continue
            if same(found[axis], 1):
                found[axis] = length
            elif not same(length, 1):
                raise ValueError(f"shapes {', '.join(str(tuple(one)) for one in shapes)} cannot be broadcast")
    return tuple(found)


def resolved_shape(size: Any, shape: Sequence[Any]) -> Shape:
    """With the length that a negative one stands for."""
    lengths = list(shape)
    unknown = [axis for axis, length in enumerate(lengths) if length < 0]
    rest = math.prod(length for axis, length in enumerate(lengths) if axis not in unknown)
    if len(unknown) == 1 and rest:
        lengths[unknown[0]] = size // rest
    if any(length < 0 for length in lengths) or not same(math.prod(lengths), size):
        raise ValueError(f"cannot reshape array of size {size} into shape {tuple(shape)}")
    return tuple(lengths)


def _reshaped_strides(shape: Shape, strides: Shape, new: Shape, itemsize: int) -> Shape:
    runs: list[tuple[Any, Any]] = []
    for length, stride in zip(shape, strides):
        if length != 1:
            joins = runs and runs[-1][1] == length * stride
            runs.append((runs.pop()[0] * length if joins else length, stride))
    found, taken = [], 1
    for length in reversed(new):
        found.append(runs[-1][1] * taken if runs else itemsize)
        taken *= length
        if len(runs) > 1 and taken == runs[-1][0]:
            taken, _ = 1, runs.pop()
    if len(runs) > 1 and 0 not in new:
        raise NeedsCopy
    return tuple(reversed(found))


def slice_range(part: slice, length: Any) -> tuple[Any, Any, int]:
    """The first index, the count and the step."""
    step = 1 if part.step is None else int(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def end(given: Any, default: Any) -> Any:
        if given is None:
            return default
        return max(given + length, low) if given < 0 else given if given <= high else high

    first, stop = (
        (end(part.start, low), end(part.stop, high))
        if step > 0
        else (end(part.start, high), end(part.stop, low))
    )
    span = (stop - first) * (1 if step > 0 else -1)
    if span <= 0:
        return 0, 0, 1
    return (first, 1, 1) if abs(step) > 1 << 32 else (first, (span + abs(step) - 1) // abs(step), step)


class Region:
    """It has NumPy's attributes and views. Without a `buffer`, it is a placeholder.

    `offset` and `strides` count bytes. In a loop, it moves on by `advance` at each turn.
    """

    __slots__ = ("advance", "buffer", "dtype", "offset", "shape", "strides")
    flags = SimpleNamespace(aligned=True, writeable=True)

    def __init__(
        self,
        shape: Shape,
        dtype: np.dtype,
        strides: Shape,
        buffer: Any = None,
        offset: Any = 0,
        advance: Any = 0,
    ) -> None:
        self.shape, self.dtype, self.strides = shape, dtype, strides
        self.buffer, self.offset, self.advance = buffer, offset, advance

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Any:
        return self.size * self.itemsize

    def _view(self, shape: Sequence[Any], strides: Sequence[Any], moved: Any = 0) -> Region:
        return Region(
            tuple(shape), self.dtype, tuple(strides), self.buffer, self.offset + moved, self.advance
        )

    def transpose(self, *axes: Any) -> Region:
        order: Any = axes[0] if len(axes) == 1 and np.iterable(axes[0]) else axes or range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError("axes don't match array")
        return self._view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def swapaxes(self, a: int, b: int) -> Region:
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    def reshape(self, *shape: Any) -> Region:
        """Raises NeedsCopy where NumPy would copy."""
        given: Any = shape[0] if len(shape) == 1 and np.iterable(shape[0]) else shape
        new = resolved_shape(self.size, given)
        if self.buffer is None:
            return self._view(new, [0] * len(new))
        return self._view(new, _reshaped_strides(self.shape, self.strides, new, self.itemsize))

    def squeeze(self, axis: Any = None) -> Region:
        ones = [one for one, length in enumerate(self.shape) if axis is None and same(length, 1)]
        axes = ones if axis is None else normalize_axis_tuple(axis, self.ndim)
        if not all(same(self.shape[one], 1) for one in axes):
            raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
        return self[tuple(0 if one in axes else slice(None) for one in range(self.ndim))]

    def __getitem__(self, key: Any) -> Region:
        """For integers, slices, None and an Ellipsis."""
        parts = list(key) if isinstance(key, tuple) else [key]
        left_out = self.ndim - sum(part is not None and part is not Ellipsis for part in parts)
        if left_out < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        at = next((place for place, part in enumerate(parts) if part is Ellipsis), len(parts))
        parts[at : at + 1] = [slice(None)] * left_out
        axes, shape, strides, moved = zip(self.shape, self.strides), [], [], 0
        for part in parts:
            length, stride = (1, 0) if part is None else next(axes)
            if part is None or isinstance(part, slice):
                first, count, step = slice_range(part or slice(None), length)
                shape.append(count)
                strides.append(stride * step)
            elif -length <= part < length:
                first = part + length if part < 0 else part
            else:
                raise IndexError(f"index {part} is out of bounds for an axis with size {length}")
            moved += first * stride
        return self._view(shape, strides, moved)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """For what only NumPy can work out. The plan is then for these lengths alone."""
        if self.buffer is not None:
            raise TypeError("a Region has no elements")
        return placeholder(tuple(map(int, self.shape)), dtype or self.dtype)

    def __repr__(self) -> str:
        return f"Region({self.shape}, {self.dtype}, {self.strides})"


def placeholder(shape: Sequence[Any], dtype: Any) -> Any:
    """Read-only zeros that take no memory."""
    if is_free(*shape):
        return Region(tuple(shape), np.dtype(dtype), (0,) * len(shape))
    return np.ndarray(shape, dtype, _ZERO, 0, (0,) * len(shape))


def outline(array: Any) -> Region:
    """A placeholder that takes free lengths in its methods, even if it has none itself."""
    return Region(array.shape, array.dtype, (0,) * array.ndim)


def as_region(array: Any) -> Region:
    """A constant is the buffer of its own Region."""
    return array if type(array) is Region else Region(array.shape, array.dtype, array.strides, array)


def broadcast_to(array: Any, shape: Sequence[Any]) -> Any:
    """``np.broadcast_to``, for Regions and free lengths too."""
    if type(array) is not Region and not is_free(*shape):
        return array if array.shape == shape else np.broadcast_to(array, shape)
    region, added = as_region(array), len(shape) - array.ndim
    strides = [0] * added
    for length, stride, new in zip(region.shape, region.strides, shape[max(added, 0) :]):
        if added < 0 or not (_is_one(length) or same(length, new) or same(length, 1)):
            raise ValueError(f"shape {array.shape} cannot be broadcast to {tuple(shape)}")
        strides.append(stride if length == new else 0)
    return region._view(shape, strides)
