"""Replaces methods of a class so that the original ones stay within reach."""

from collections.abc import Callable
from functools import wraps

from fastnorm.onnx._session import OURS

Method = Callable[..., object]


def public_methods(kind: type) -> list[str]:
    return [name for name in dir(kind) if not name.startswith("_") and callable(getattr(kind, name))]


def original(kind: type, name: str) -> Method:
    """Return the method as it was before any `replace`."""
    method = getattr(kind, name)
    is_ours = getattr(method, "__globals__", {}).get("__package__") == __package__
    return method.__wrapped__ if is_ours else method


def replace(kind: type, name: str, method: Method) -> None:
    setattr(kind, name, wraps(original(kind, name))(method))


def become(shell: object, theirs: object) -> None:
    """Give an object the state of one that ONNX Runtime serves, so that its original methods work."""
    vars(shell).update(vars(theirs))
    vars(shell).pop(OURS, None)
