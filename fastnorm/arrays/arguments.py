"""Checks and conversions of arguments. Each takes the caller's name, to start its error messages."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import TypeGuard, TypeVar, TypeVarTuple, cast

import numpy as np
from numpy.typing import ArrayLike

from fastnorm import _imports
from fastnorm.arrays.lengths import Length

Shape = tuple[int, ...]
Pair = tuple[int, int]
Sizes = int | Sequence[int]

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
# For each dtype that the kernels store, the one that they compute in. bfloat16 joins when first
# seen, because importing ml_dtypes can take ten times as long as importing NumPy.
COMPUTE_TYPES: dict[np.dtype, np.dtype] = {FLOAT32: FLOAT32, FLOAT64: FLOAT64, np.dtype(np.float16): FLOAT32}
# The slope of a leaky ReLU, unless another is given.
NEGATIVE_SLOPE = 0.01
ACTIVATIONS = (None, "relu", "leaky_relu", "silu", "gelu", "sigmoid")
# Sizes, strides and paddings below this cannot overflow the kernels' 64-bit products.
LARGEST_EXTENT = 2**31 - 1

_Checked = TypeVar("_Checked")
_Values = TypeVarTuple("_Values")
_SIMPLE = frozenset({int, float, bool, str, type(None)})
_JUST_INT = frozenset({int})


class Opaque:
    """This object takes an array's place while the call cache records, and must not be converted to one."""

    __slots__ = ()


def remembering(check: Callable[[*_Values], _Checked]) -> Callable[[*_Values], _Checked]:
    """Caches the answers for simple values and tuples of ints, which repeat even where the shapes do not."""
    remembered: Callable[..., _Checked] = lru_cache(256, typed=True)(check)

    def checked(*values: *_Values) -> _Checked:
        for value in values:
            if type(value) not in _SIMPLE and not (
                type(value) is tuple and _JUST_INT.issuperset(map(type, value))
            ):
                return check(*values)
        return remembered(*values)

    return checked


def is_masked(value: object) -> bool:
    # numpy.ma loads lazily, and nothing is masked until it has.
    return "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray)


def is_float(dtype: np.dtype) -> bool:
    if dtype.kind == "V" and dtype not in COMPUTE_TYPES and dtype.name == "bfloat16":
        COMPUTE_TYPES[dtype.newbyteorder("=")] = FLOAT32
    return dtype in COMPUTE_TYPES or (not dtype.isnative and dtype.newbyteorder() in COMPUTE_TYPES)


def is_half(dtype: np.dtype) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_real(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def as_array(value: object) -> np.ndarray:
    """Do what ``np.asarray`` does, also for the bfloat16 tensors that PyTorch does not convert."""
    if isinstance(value, Opaque):
        return cast(np.ndarray, value)
    try:
        return np.asarray(value)
    except TypeError:
        torch = sys.modules.get("torch")
        if not (torch and isinstance(value, torch.Tensor) and value.dtype is torch.bfloat16):
            raise
    return np.asarray(value.view(torch.int16)).view(_imports.load("ml_dtypes").bfloat16)


def real_array(function: str, name: str, value: object) -> np.ndarray:
    if type(value) is np.ndarray and value.dtype in COMPUTE_TYPES:
        return value
    if is_masked(value):
        raise TypeError(f"{function}: {name} is a masked array; fill it first, with its filled method")
    try:
        array = value if type(value) is np.ndarray else as_array(value)
    except ValueError as error:
        raise ValueError(f"{function}: {name} is not an array: {error}") from None
    if not is_real(array.dtype):
        raise TypeError(
            f"{function}: {name} must hold float16, bfloat16, float32, float64, integers or bools, "
            f"not {'None' if value is None else array.dtype}"
        )
    return array


def float_type(dtype: np.dtype) -> np.dtype:
    """Return the dtype of a function's result."""
    if dtype.kind in "biu":
        return np.result_type(dtype, np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder()


def floats(function: str, name: str, value: object) -> np.ndarray:
    """Return an aligned array of one of the kernels' dtypes, with any strides."""
    if type(value) is np.ndarray and value.dtype in COMPUTE_TYPES and value.flags.aligned:
        return value
    array = real_array(function, name, value)
    return array.astype(float_type(array.dtype), copy=not array.flags.aligned)


def shaped(function: str, name: str, value: ArrayLike, shape: Shape) -> np.ndarray:
    array = real_array(function, name, value)
    if array.shape != shape:
        raise ValueError(f"{function}: {name} must have shape {shape}, not {array.shape}")
    return array


def parameter(function: str, name: str, value: ArrayLike, shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Return a contiguous, aligned array of this shape and dtype."""
    if (
        (type(value) is np.ndarray or isinstance(value, Opaque))
        and value.dtype is dtype
        and value.shape == shape
    ):
        flags = value.flags
        if flags.c_contiguous and flags.aligned:
            return value
    return shaped(function, name, value, shape).astype(dtype, order="C")


def finite_number(function: str, name: str, value: object) -> float:
    if type(value) is not float and type(value) is not int:
        if isinstance(value, np.ndarray | np.generic) and value.ndim == 0 and is_real(value.dtype):
            value = value.item()
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{function}: {name} must be a number, not {value!r}")
    # An integer may be too large for a float, so it is compared as it is.
    if not abs(cast(float, value)) <= sys.float_info.max:
        raise ValueError(f"{function}: {name} must be finite, not {value}")
    return float(value)


def epsilon(function: str, eps: float, *, zero_allowed: bool = True) -> float:
    if type(eps) is float and 0 < eps < math.inf:
        return eps
    eps = finite_number(function, "eps", eps)
    if eps < 0 or (eps == 0 and not zero_allowed):
        raise ValueError(f"{function}: eps must be {'zero or ' if zero_allowed else ''}positive, not {eps}")
    return eps


def fraction(function: str, name: str, value: float) -> float:
    value = finite_number(function, name, value)
    if not 0 <= value <= 1:
        raise ValueError(f"{function}: {name} must be from 0 to 1, not {value}")
    return value


def momentum_of(function: str, momentum: float) -> float:
    return fraction(function, "momentum", momentum)


def integer(function: str, name: str, value: object, least: int, most: int = LARGEST_EXTENT) -> int:
    if type(value) is not int and type(value) is not Length:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{function}: {name} must be an integer, not {value!r}")
        value = int(value)
    if not least <= value <= most:
        raise ValueError(f"{function}: {name} must be from {least} to {most}, not {value}")
    return value


def is_sequence(value: object) -> TypeGuard[Sequence[object]]:
    return isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim > 0)


def pair(function: str, name: str, value: object, least: int) -> Pair:
    """Return a value for the rows and one for the columns; a single one serves both."""
    if not is_sequence(value):
        value = value, value
    if len(value) != 2:
        raise ValueError(f"{function}: {name} must be one number or two, not {value!r}")
    return integer(function, name, value[0], least), integer(function, name, value[1], least)


def window_values(function: str, name: str, value: object, least: int, rank: int = 2) -> Shape:
    """Return a value for each spatial axis. As in PyTorch, a number or a sequence of one serves them all."""
    if not is_sequence(value):
        return (integer(function, name, value, least),) * rank
    if len(value) not in (1, rank):
        counts = ("one number", "one number or two", "one number or three")[rank - 1]
        raise ValueError(f"{function}: {name} must be {counts}, not {value!r}")
    return tuple([integer(function, name, item, least) for item in value]) * (rank // len(value))


def axis_index(function: str, name: str, axis: object, rank: int) -> int:
    if rank == 0:
        raise ValueError(f"{function}: x must have at least one axis, not shape ()")
    return integer(function, name, axis, -rank, rank - 1) % rank


def flag(function: str, name: str, value: object) -> bool:
    if type(value) is bool:
        return value
    if not isinstance(value, Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{function}: {name} must be True or False, not {value!r}")
    return bool(value)


def choice(function: str, name: str, value: object, choices: Sequence[str | None]) -> int:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{function}: {name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return choices.index(value)
