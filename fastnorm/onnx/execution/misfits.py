"""Words for a node that is so unlike its operator that the translation trips over it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_LONGEST_TEXT = 400


def _is_explained(error: Exception) -> bool:
    """Python's own complaints speak of the translation's code, and not of the model."""
    if isinstance(error, ValueError):
        return not re.match(r"(not enough|too many) values|(zip|min|max)\(\)", str(error))
    if isinstance(error, IndexError):
        return str(error).startswith(("index ", "position "))
    return isinstance(error, TypeError) and bool(re.match(r"\w+: ", str(error)))


def _described(value: Any) -> str:
    if value is None or isinstance(value, list):
        return "none" if value is None else "a sequence"
    return f"{value.dtype}{list(map(int, value.shape))}"


def in_plain_words(error: Exception, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> Exception:
    if _is_explained(error):
        return error
    given = [*map(_described, inputs)] + [
        f"{name}={_described(one) if isinstance(one, np.ndarray) else one}"
        for name, one in attributes.items()
        if isinstance(one, int | float | str | list | np.ndarray)
    ]
    return ValueError(f"the operator cannot take ({', '.join(given)[:_LONGEST_TEXT]})")
