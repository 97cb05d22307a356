# cython: boundscheck=True, wraparound=True, cdivision=False
"""An array that a plan will have: its lengths may be free, and its memory is not there yet."""

from types import SimpleNamespace

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fastnorm.arrays.lengths import Length, same

cimport cython

cdef object ndarray = np.ndarray, ZERO = bytes(16)


class NeedsCopy(Exception):
    """No strides give the reshaped Region."""


cdef bint _is_one(length) except -1:
    return type(length) is int and length == 1


cdef bint _any_free(shape) except -1:
    for length in shape:
        if type(length) is Length:
            return True
    return False


cdef _product(lengths):
    """The free lengths go first, since layers that differ in their channels share that part."""
    free = fixed = <object>1
    for length in lengths:
        if type(length) is Length:
            free = length if _is_one(free) else free * length
        else:
            fixed = fixed * length
    return free * fixed


cdef _spread(tuple arguments):
    """Numbers may come one by one, or in one sequence."""
    is_sequence = len(arguments) == 1 and (type(arguments[0]) is tuple or np.iterable(arguments[0]))
    return arguments[0] if is_sequence else arguments


def broadcast_shapes(*shapes):
    found = []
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
                listed = ", ".join([str(tuple(given)) for given in shapes])
                raise ValueError(f"shapes {listed} cannot be broadcast")
    return tuple(found)


cdef tuple _resolved_shape(size, shape):
    """Return the shape with its negative length worked out."""
    lengths = list(shape)
    unknown = [axis for axis, length in enumerate(lengths) if length < 0]
    rest = _product([length for axis, length in enumerate(lengths) if axis not in unknown])
    if len(unknown) == 1 and rest:
        lengths[unknown[0]] = size // rest
    if any([length < 0 for length in lengths]) or not same(_product(lengths), size):
        raise ValueError(f"cannot reshape array of size {size} into shape {tuple(shape)}")
    return tuple(lengths)


cdef tuple _reshaped_strides(shape, strides, new, itemsize):
    runs = []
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


cdef _end(given, default, length, low, high):
    if given is None:
        return default
    return max(given + length, low) if given < 0 else given if given <= high else high


cpdef tuple slice_range(part, length):
    """Return the first index, the count and the step."""
    step = 1 if part.step is None else int(part.step)
    if not step:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    first = _end(part.start, low if step > 0 else high, length, low, high)
    stop = _end(part.stop, high if step > 0 else low, length, low, high)
    span = (stop - first) * (1 if step > 0 else -1)
    if span <= 0:
        return 0, 0, 1
    return (first, 1, 1) if abs(step) > 2**32 else (first, (span + abs(step) - 1) // abs(step), step)


@cython.final
cdef class Region:
    """A Region has an array's attributes and views. Without a `buffer`, it is a placeholder.

    `offset` and `strides` count bytes. In a loop, it moves on by `advance` at each iteration.
    """

    cdef public object shape, dtype, strides, buffer, offset, advance
    flags = SimpleNamespace(aligned=True, writeable=True)

    def __init__(self, shape, dtype, strides, buffer=None, offset=0, advance=0):
        self.shape, self.dtype, self.strides = shape, dtype, strides
        self.buffer, self.offset, self.advance = buffer, offset, advance

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return _product(self.shape)

    @property
    def itemsize(self):
        return self.dtype.itemsize

    @property
    def nbytes(self):
        return self.size * self.itemsize

    cdef Region _view(self, shape, strides, moved=0):
        return Region(
            tuple(shape), self.dtype, tuple(strides), self.buffer, self.offset + moved, self.advance
        )

    def transpose(self, *axes):
        order = _spread(axes) if axes else range(self.ndim)[::-1]
        if len(order) != self.ndim:
            raise ValueError("axes don't match array")
        return self._view([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def swapaxes(self, a, b):
        order = list(range(self.ndim))
        order[a], order[b] = order[b], order[a]
        return self.transpose(order)

    def reshape(self, *shape):
        """Raise NeedsCopy where NumPy would copy."""
        new = _resolved_shape(self.size, _spread(shape))
        if self.buffer is None:
            return self._view(new, [0] * len(new))
        return self._view(new, _reshaped_strides(self.shape, self.strides, new, self.itemsize))

    def squeeze(self, axis=None):
        singletons = [at for at, length in enumerate(self.shape) if axis is None and same(length, 1)]
        axes = singletons if axis is None else normalize_axis_tuple(axis, self.ndim)
        if not all([same(self.shape[at], 1) for at in axes]):
            raise ValueError("cannot select an axis to squeeze out which has size not equal to one")
        return self[tuple([0 if at in axes else slice(None) for at in range(self.ndim)])]

    def __getitem__(self, key):
        """The key may hold integers, slices, None and an Ellipsis."""
        parts = list(key) if isinstance(key, tuple) else [key]
        left_out = self.ndim - len([part for part in parts if part is not None and part is not Ellipsis])
        if left_out < 0:
            raise IndexError(f"too many indices for an array of shape {self.shape}")
        at = [part is Ellipsis for part in (*parts, Ellipsis)].index(True)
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

    def __array__(self, dtype=None, copy=None):
        """Return a NumPy placeholder, for what only NumPy can work out. That fixes the lengths."""
        if self.buffer is not None:
            raise TypeError("a Region has no elements")
        return placeholder(tuple(map(int, self.shape)), dtype or self.dtype)

    def __repr__(self):
        return f"Region({self.shape}, {self.dtype}, {self.strides})"


cpdef placeholder(shape, dtype):
    """Return read-only zeros that take no memory."""
    if _any_free(shape):
        return Region(tuple(shape), np.dtype(dtype), (0,) * len(shape))
    return ndarray(shape, dtype, ZERO, 0, (0,) * len(shape))


def outline(array):
    """Return a placeholder that takes free lengths in its methods, even if it has none itself."""
    return Region(array.shape, array.dtype, (0,) * array.ndim)


cpdef Region as_region(array):
    """A constant is the buffer of its own Region."""
    return array if type(array) is Region else Region(array.shape, array.dtype, array.strides, array)


def broadcast_to(array, shape):
    """Do what ``np.broadcast_to`` does, for Regions and free lengths too."""
    if type(array) is not Region and not _any_free(shape):
        return array if array.shape == shape else np.broadcast_to(array, shape)
    cdef Region region = as_region(array)
    added = len(shape) - array.ndim
    strides = [0] * added
    for length, stride, new in zip(region.shape, region.strides, shape[max(added, 0) :]):
        if added < 0 or not (_is_one(length) or same(length, new) or same(length, 1)):
            raise ValueError(f"shape {array.shape} cannot be broadcast to {tuple(shape)}")
        # Asking whether a free length is 1 would cost a guard.
        strides.append(stride if (_is_one(new) if _is_one(length) else length == new) else 0)
    return region._view(shape, strides)
