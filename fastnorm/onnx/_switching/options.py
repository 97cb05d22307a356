"""Notes which SessionOptions of ONNX Runtime are plain, so that a session need not probe them."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

from fastnorm.onnx._session import SessionOptions, SessionOptionsLike
from fastnorm.onnx._switching.patching import Method, original, public_methods, replace

if TYPE_CHECKING:
    import onnxruntime

# These were made since `switch`, and only their attributes have been set.
_plain: WeakSet[object] = WeakSet()


def simplified(options: onnxruntime.SessionOptions) -> SessionOptionsLike:
    return SessionOptions(options.intra_op_num_threads) if options in _plain else options


def _noting(kind: type, name: str) -> Method:
    theirs, note = original(kind, name), _plain.add if name == "__init__" else _plain.discard

    def method(self: onnxruntime.SessionOptions, *arguments: object, **keywords: object) -> object:
        note(self)
        return theirs(self, *arguments, **keywords)

    return method


def switch(kind: type) -> None:
    for name in ("__init__", *public_methods(kind)):
        if not name.startswith(("get_", "has_")):
            replace(kind, name, _noting(kind, name))
