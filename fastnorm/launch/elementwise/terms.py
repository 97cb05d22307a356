"""The terms that the elementwise machine can do, and the type in which it does each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import COMPUTE_TYPES, is_float, is_real

BOOL, INT64, UINT64 = np.dtype(bool), np.dtype(np.int64), np.dtype(np.uint64)

ACTIVATIONS = {"relu", "leaky_relu", "silu", "gelu", "gelu_tanh", "sigmoid"}
LOGIC = {"logical_and", "logical_or", "logical_xor", "logical_not"}
_TESTS = {"equal", "not_equal", "isnan", "isinf", "isfinite"}
_ORDERED = {"less", "less_equal", "greater", "greater_equal", "maximum", "minimum", "absolute"}
_BITWISE = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_WRAPPING = {"add", "subtract", "multiply", "negative", "positive", "square"}
_ROUNDING = {"floor", "ceil", "trunc", "rint"}
_FUNCTIONS = {"divide", "reciprocal", "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "power"}
_DIVISIONS = {"floor_divide", "remainder", "fmod", "left_shift", "right_shift"}

_ON_FLOATS = _TESTS | _ORDERED | _WRAPPING | _ROUNDING | _FUNCTIONS | {"sign"}
_ON_INTEGERS = _TESTS | _ORDERED | _WRAPPING | _ROUNDING | _BITWISE | _DIVISIONS | {"sign"}
# A lane holds the bits of a uint64, and would order them as an int64.
_ON_UINT64 = _TESTS | _WRAPPING | _BITWISE
_ON_BOOLS = _TESTS | _ORDERED | _BITWISE | {"add", "multiply"}


class Term(NamedTuple):
    name: str
    arguments: tuple[int, ...]  # the operands are numbered first, and then the terms
    dtype: np.dtype
    number: float | int = 0


def is_element_type(dtype: np.dtype) -> bool:
    return dtype in COMPUTE_TYPES or (dtype.isnative and is_real(dtype))


def lanes_for(dtype: np.dtype) -> np.dtype:
    return COMPUTE_TYPES[dtype] if is_float(dtype) else BOOL if dtype == BOOL else INT64


def _common_lanes(dtypes: Sequence[np.dtype]) -> np.dtype | None:
    """Returns the lanes that hold all the dtypes exactly, if there are any."""
    kinds = {lanes_for(dtype) for dtype in dtypes} - {BOOL}
    if len(kinds) > 1 and INT64 in kinds:
        return None
    return max(kinds, key=lambda dtype: dtype.itemsize, default=BOOL)


def _of_ufunc(name: str, argument_dtypes: Sequence[np.dtype], result_dtype: np.dtype) -> np.dtype | None:
    try:
        *loop, result = getattr(np, name).resolve_dtypes((*argument_dtypes, None))
    except TypeError:
        return None
    if result != result_dtype or len(set(loop)) > 1 or not is_element_type(loop[0]):
        return None
    lanes = lanes_for(loop[0])
    known = (
        _ON_UINT64 if loop[0] == UINT64 else {"f": _ON_FLOATS, "i": _ON_INTEGERS, "b": _ON_BOOLS}[lanes.kind]
    )
    return lanes if name in known else None


def compute_type(name: str, argument_dtypes: Sequence[np.dtype], result_dtype: np.dtype) -> np.dtype | None:
    """Returns float32, float64 or int64; bool if any of them will do; None if the machine lacks the term."""
    if not all(map(is_element_type, (*argument_dtypes, result_dtype))):
        return None
    lanes = lanes_for(result_dtype)
    if name == "constant":
        return lanes
    if name == "astype":
        source = lanes_for(argument_dtypes[0])
        return (
            BOOL
            if source == BOOL
            else _common_lanes((source, lanes)) or (lanes if source == INT64 else source)
        )
    if name in LOGIC:
        return _common_lanes(argument_dtypes)
    if name == "where" or name in ACTIVATIONS or name in ("erf", "expit"):
        values = argument_dtypes[1:] if name == "where" else argument_dtypes
        if not all(np.can_cast(dtype, result_dtype) for dtype in values):
            return None
        if name == "where":
            common = _common_lanes((argument_dtypes[0], lanes))
            return lanes if common is not None and common == lanes else None
        return lanes if lanes.kind == "f" else None
    return _of_ufunc(name, argument_dtypes, result_dtype) if name in _ON_FLOATS | _ON_INTEGERS else None
