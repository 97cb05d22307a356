"""Error messages for a node that is so unlike its operator that the translation trips over it."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from fastnorm.graph.trace import Tracer
from fastnorm.onnx.ir import Attribute

_LONGEST_TEXT = 400


def _is_explained(error: Exception) -> bool:
    """Python's own complaints speak of the translation's code, and not of the model."""
    if isinstance(error, ValueError):
        return not re.match(r"(not enough|too many) values|(zip|min|max)\(\)", str(error))
    if isinstance(error, IndexError):
        return str(error).startswith(("index ", "position "))
    return isinstance(error, TypeError) and bool(re.match(r"\w+: ", str(error)))


def _described(value: Tracer | np.ndarray | list[Tracer] | None) -> str:
    if value is None or isinstance(value, list):
        return "none" if value is None else "a sequence"
    return f"{value.dtype}{list(map(int, value.shape))}"


def in_plain_words(
    error: Exception, inputs: Sequence[Tracer | list[Tracer] | None], attributes: Mapping[str, Attribute]
) -> Exception:
    if _is_explained(error):
        return error
    given = [*map(_described, inputs)] + [
        f"{name}={_described(value) if isinstance(value, np.ndarray) else value}"
        for name, value in attributes.items()
        if isinstance(value, int | float | str | list | np.ndarray)
    ]
    return ValueError(f"the operator cannot take ({', '.join(given)[:_LONGEST_TEXT]})")
