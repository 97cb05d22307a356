"""Arrays whose elements Python cannot read, which prove that a call did nothing but launch Jobs.

A stand-in has NumPy's attributes and views. Copies and comparisons become Jobs, and asking whether
its bools are all true or all false becomes a guard. Anything else raises, and the call is then not cached.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NoReturn, Protocol, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from fastnorm.arrays.arguments import COMPUTE_TYPES, Opaque
from fastnorm.arrays.memory import order_of, owner_of, start_of
from fastnorm.executor.queue import NOW, Queue
from fastnorm.launch.elementwise.copies import copy
from fastnorm.launch.elementwise.formulas import Formula, evaluate
from fastnorm.launch.elementwise.large_arrays import COMPARISONS
from fastnorm.launch.elementwise.reductions import can_reduce, reduced
from fastnorm.launch.elementwise.terms import BOOL

_LAYOUT = frozenset({"shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"})
_VIEW_METHODS = frozenset({"transpose", "swapaxes", "squeeze", "view"})
_VIEW_FUNCTIONS = frozenset({np.broadcast_to, np.moveaxis, np.expand_dims, np.flip})


class Unrecordable(Exception):
    """The call does something that a replay could not repeat."""


@dataclass(eq=False)
class Memory:
    """An argument of the recorded call, or an array that its queue allocated."""

    array: np.ndarray
    is_argument: bool = False
    must_be_aligned: bool = False  # to a cache line


class GuardingQueue(Queue, Protocol):
    def guard(self, bools: StandIn, expected: bool) -> None:
        """A replay holds only if each of these has the expected value."""


def _is_nan(x: np.ndarray) -> np.ndarray:
    return x != x


# These give bools and never warn, so a Job gives just what NumPy does.
_FORMULAS: dict[np.ufunc, Formula] = {ufunc: ufunc for ufunc in COMPARISONS}
_FORMULAS |= {np.isnan: _is_nan, np.bitwise_and: np.multiply}


class StandIn(Opaque, NDArrayOperatorsMixin):
    __slots__ = ("_queue", "array", "is_scalar", "memory")

    def __init__(self, array: np.ndarray, memory: Memory, queue: GuardingQueue) -> None:
        self.array, self.memory, self._queue, self.is_scalar = array, memory, queue, False

    # ``isinstance`` takes it for an array, but NumPy's and Cython's own checks do not.
    __class__ = property(lambda _: np.ndarray)

    def as_array(self) -> np.ndarray:
        return cast(np.ndarray, self)

    @property
    def offset(self) -> int:
        return start_of(self.array) - start_of(self.memory.array)

    @property
    def base(self) -> StandIn | None:
        whole = self.memory.array
        return None if self.array is whole else StandIn(whole, self.memory, self._queue)

    @property
    def ctypes(self) -> SimpleNamespace:
        """A stand-in's address is good only for finding the start of a cache line."""
        self.memory.must_be_aligned = True
        return SimpleNamespace(data=self.offset)

    def _is_view(self, array: np.ndarray) -> bool:
        return type(array) is np.ndarray and owner_of(array) is owner_of(self.array)

    def _viewed(self, view: np.ndarray) -> StandIn:
        if not self._is_view(view):
            raise Unrecordable("NumPy made a copy")
        return StandIn(view, self.memory, self._queue)

    def __getattr__(self, name: str) -> object:
        if name in _LAYOUT:
            return getattr(self.array, name)
        if name in ("T", "mT"):
            return self._viewed(getattr(self.array, name))
        if name in _VIEW_METHODS:
            return lambda *arguments: self._viewed(getattr(self.array, name)(*arguments))
        if hasattr(np.ndarray, name) and not name.startswith("__"):
            raise Unrecordable(f"ndarray.{name}")
        raise AttributeError(name)

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, key: Any) -> StandIn:
        if not isinstance(found := self.array[key], np.generic):
            return self._viewed(found)
        scalar = self[(*key, ...) if isinstance(key, tuple) else (key, ...)]
        scalar.is_scalar = True
        return scalar

    def reshape(self, *shape: Any) -> StandIn:
        found = self.array.reshape(*shape)
        return self._viewed(found) if self._is_view(found) else self.copy().reshape(*shape)

    def ravel(self) -> StandIn:
        return (self if self.array.flags.c_contiguous else self.copy()).reshape(-1)

    def __setitem__(self, key: object, value: np.ndarray | float) -> None:
        target = self[key]
        source = value if isinstance(value, np.ndarray) else np.array(value, self.array.dtype)
        if np.may_share_memory(target.as_array(), source):
            source = source.copy()
        copy(self._queue, target.as_array(), source)

    def fill(self, value: float) -> None:
        self[...] = value

    def astype(self, dtype: DTypeLike, order: str = "K", copy: bool = True) -> StandIn:
        array, dtype = self.array, np.dtype(dtype)
        if order not in "CK":
            raise Unrecordable(f"order {order}")
        if not copy and dtype == array.dtype and (order == "K" or array.flags.c_contiguous):
            return self
        result = cast(StandIn, NOW.empty(array.shape, dtype, order_of(array) if order == "K" else None))
        result[...] = self.as_array()
        return result

    def copy(self, order: str = "C") -> StandIn:
        return self.astype(self.array.dtype, order)

    def _all_are(self, expected: bool) -> bool:
        if self.array.dtype != bool or not (self.array == expected).all():
            raise Unrecordable("the call depends on its values")
        self._queue.guard(self.ravel(), expected)
        return expected

    def __bool__(self) -> bool:
        return self._all_are(bool(self.array))

    def all(self) -> bool:
        return self._all_are(True)

    def any(self, axis: int | None = None, keepdims: bool = False) -> bool | np.ndarray:
        if axis is None and not keepdims:
            return self._all_are(False)
        if axis is None or not (keepdims and self.array.dtype == BOOL and can_reduce("max", self.array)):
            raise Unrecordable("ndarray.any")
        return reduced("max", self.as_array(), (axis,), BOOL)

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise Unrecordable("NumPy asked for the elements")

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, /, *inputs: Any, **keywords: object
    ) -> np.ndarray:
        dtype, formula = self.array.dtype, _FORMULAS.get(ufunc)
        takes_dtype = dtype == BOOL if ufunc is np.bitwise_and else dtype in COMPUTE_TYPES
        if formula and takes_dtype and method == "__call__" and not keywords:
            operands = [np.array(x, dtype) if type(x) in (int, float) else x for x in inputs]
            if all(isinstance(x, np.ndarray) and x.dtype == dtype for x in operands):
                return evaluate(formula, BOOL, *operands)
        raise Unrecordable(f"{ufunc.__name__}.{method}")

    def __array_function__(
        self,
        function: Callable[..., np.ndarray],
        _: object,
        arguments: Sequence[object],
        keywords: Mapping[str, object],
    ) -> object:
        if function in _VIEW_FUNCTIONS and arguments[0] is self:
            return self._viewed(function(self.array, *arguments[1:], **keywords))
        if function is np.may_share_memory:
            # The key says that `out` lies apart from every argument that does not have the same stand-in.
            arrays = [x.array for x in arguments if type(x) is StandIn and x.memory is self.memory]
            return len(arrays) == 2 and function(*arrays)
        raise Unrecordable(function.__name__)
