"""Finds the arrays among a compiled function's arguments, and the key under which its plan is kept."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from contextlib import suppress
from types import MethodType

import numpy as np

from fastnorm.arrays.arguments import Shape, real_array
from fastnorm.arrays.broadcasting import unbroadcast
from fastnorm.arrays.memory import Order, memory_order, order_of
from fastnorm.functional.pillow import mode_of
from fastnorm.operand.trees import map_leaves
from fastnorm.tensor.dlpack import imported
from fastnorm.tensor.tensor import Tensor
from fastnorm.tensor.watch import Watched, dict_of, fields_of

_ARRAY_PROTOCOLS = "__array__", "__dlpack__", "__array_interface__", "__array_struct__"


def is_array_like(value: object) -> bool:
    """Other libraries' tensors count as arrays. NumPy's scalars never change, and count as numbers."""
    if isinstance(value, None | int | float | str | np.generic | type | Watched):
        return False
    # On the type, since an object's __getattr__ may answer to any name.
    if any(hasattr(type(value), name) for name in _ARRAY_PROTOCOLS):
        return True
    with suppress(KeyError):
        return (
            isinstance(interface := getattr(value, "__array_interface__", None), dict)
            and "typestr" in interface
        )
    return False


def is_foreign(value: object) -> bool:
    return not isinstance(value, np.ndarray | Tensor) and is_array_like(value)


def _as_array(value: object) -> np.ndarray:
    by_dlpack = not hasattr(value, "__array__") or str(getattr(value, "dtype", "")).endswith("bfloat16")
    array = real_array("compile", "an argument", imported(value) if by_dlpack else value)
    return array.astype(array.dtype.newbyteorder("="), copy=not array.flags.aligned)


@functools.lru_cache(maxsize=256)
def _layout(shape: Shape, strides: Shape) -> tuple[Order, tuple[bool, ...]]:
    """Return the memory order, and which axes are broadcast. Crops of different images agree in both."""
    repeats = tuple(length > 1 and not stride for length, stride in zip(shape, strides))
    return memory_order(shape, strides), repeats


def without_gaps(array: np.ndarray) -> np.ndarray:
    """Return the array with strides that follow from the shape, dtype and layout alone."""
    if array.flags.c_contiguous:
        return array
    order = order_of(array)
    dense = np.ascontiguousarray(unbroadcast(array).transpose(order)).transpose(np.argsort(order))
    return np.broadcast_to(dense, array.shape)


def _state_key(value: object, depth: int = 4) -> object:
    """Tells apart values that are equal but may give other results, such as 1 and 1.0, or 0.0 and -0.0.

    An object's equality may also leave out attributes. One that is told by its id is kept alive by its plan.
    """
    kind = type(value)
    if isinstance(value, float | np.floating):
        return kind, repr(value)
    if kind in (int, bool, str, bytes, type(None)) or isinstance(value, np.generic | np.dtype | enum.Enum):
        return kind, value
    if not depth or kind.__hash__ in (None, object.__hash__) or isinstance(value, type):
        return id(value)
    if isinstance(value, tuple):
        return kind, *(_state_key(item, depth - 1) for item in value)
    state = {} if isinstance(value, MethodType) else (dict_of(value) or {}) | fields_of(value)
    return kind, value, *((name, _state_key(field, depth - 1)) for name, field in state.items())


class CallArguments:
    """A call's arrays, and a key for everything about it that a plan depends on.

    Its `owner` is the first argument that is equal only to itself, such as a method's instance.
    """

    __slots__ = ("arrays", "has_image_mode", "key", "owner", "tensors", "tree")

    def __init__(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        self.tree = arguments, keywords
        self.arrays: list[np.ndarray] = []
        self.tensors: list[Tensor] = []
        self.owner: object = None
        self.has_image_mode = False
        self.key = tuple(map(self._key, arguments)), self._key(keywords) if keywords else None

    def with_arrays(
        self, convert: Callable[[object, np.ndarray], object]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Return the arguments and keywords, with ``convert(argument, its array)`` for each array."""
        arrays = iter(self.arrays)
        return map_leaves(
            lambda leaf: convert(leaf, next(arrays)) if is_array_like(leaf) else leaf, self.tree
        )

    def _key(self, value: object) -> tuple[object, ...]:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return Tensor, self._key(value._array)
        if isinstance(value, np.ndarray):
            if not (
                type(value) is np.ndarray
                and value.dtype.kind == "f"
                and value.dtype.isnative
                and value.itemsize <= 8
                and value.flags.aligned
            ):
                value = _as_array(value)
            self.arrays.append(value)
            return value.shape, value.dtype, value.flags.c_contiguous or _layout(value.shape, value.strides)
        if isinstance(value, dict):
            return dict, *((name, self._key(item)) for name, item in value.items())
        if isinstance(value, tuple | list):
            return type(value), *map(self._key, value)
        if is_array_like(value):
            self.has_image_mode |= (mode := mode_of(value)) is not None
            return *self._key(_as_array(value)), mode
        kind = type(value)
        may_own = self.owner is None or self.owner is value
        if may_own and kind.__hash__ is object.__hash__ and kind.__weakrefoffset__:
            self.owner = value
            # Plans that are kept outside their owner must not keep it alive.
            return kind, value if isinstance(value, Watched) else None
        try:
            hash(value)
        except TypeError as error:
            raise TypeError(
                f"compile: an argument must be an array or hashable, not {type(value).__name__}"
            ) from error
        return (kind, value) if kind.__hash__ is object.__hash__ else (_state_key(value),)
