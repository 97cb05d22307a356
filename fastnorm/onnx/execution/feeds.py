"""Checks the inputs of a call against what the model declares."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastnorm.arrays.arguments import is_float, real_array
from fastnorm.arrays.memory import lies_in, order_of
from fastnorm.onnx.ir import DeclaredShape, TensorType
from fastnorm.onnx.reader.ort_values import array_of, is_ort_value
from fastnorm.runtime.budget import Budget

Feed = Mapping[str, ArrayLike]


class BadFeed(ValueError, TypeError):
    """The inputs' names, dtypes or shapes are not those that the model declares."""


def _as_array(name: str, given: ArrayLike, dtype: np.dtype | None) -> np.ndarray:
    """Python's numbers have no dtype, so they take the input's, unless an integer could not hold them."""
    if is_ort_value(given):
        return array_of(given, name)
    array = real_array("run", f"input {name!r}", given)
    if dtype is None or type(given) not in (list, tuple, float, int, bool):
        return array
    with np.errstate(all="ignore"):
        cast = array.astype(dtype, copy=False)
    if not (is_float(dtype) or np.array_equal(cast, array)):
        raise TypeError(f"input {name!r} must have dtype {dtype}, which cannot hold the numbers given")
    return cast


def _fits(array: np.ndarray, shape: DeclaredShape) -> bool:
    if not shape:  # applications pass a scalar as a vector of one, which ONNX Runtime lets through
        return array.size == 1
    return len(shape) == array.ndim and all(
        isinstance(declared, str) or declared == actual for declared, actual in zip(shape, array.shape)
    )


def check_names(given: Feed, declared: Mapping[str, TensorType], required: Sequence[str]) -> None:
    if not isinstance(given, Mapping):
        raise TypeError(f"the inputs must be a dict from names to arrays, not {type(given).__name__}")
    unknown = [name for name in given if name not in declared and given[name] is not None]
    problems = [f"there is no input {name!r}" for name in unknown]
    problems += [f"input {name!r} is missing" for name in required if name not in given]
    if problems:
        raise BadFeed(f"{'; '.join(problems)}; the model's inputs are {list(required)}")


def checked_feed(
    given: Feed, declared: Mapping[str, TensorType], required: Sequence[str], budget: Budget
) -> tuple[dict[str, np.ndarray], int]:
    """Return the inputs as plans take them, in the file's order, and the bytes of those that are copies.

    As in ONNX Runtime, None stands for an input that is not given.
    """
    check_names(given, declared, required)
    feed, copied = {}, 0
    for name, (dtype, shape) in declared.items():
        if name not in given or (given[name] is None and name not in required):
            continue
        array = _as_array(name, given[name], dtype)
        if dtype is None or array.dtype.newbyteorder("=") != dtype:
            raise BadFeed(f"input {name!r} must have dtype {dtype}, not {array.dtype}")
        if shape is not None and not _fits(array, shape):
            # ONNX Runtime takes any shape for a scalar, so a switched session must ask it.
            raise (BadFeed if shape else ValueError)(
                f"input {name!r} must have shape {shape}, not {array.shape}"
            )
        if not lies_in(array, dtype, order_of(array)):
            copied += array.nbytes
            budget.check(copied)
            array = array.astype(dtype, order="C")
        feed[name] = array
    return feed, copied
