"""Notes which SessionOptions of ONNX Runtime are plain, so that a session need not probe them."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakSet

from fastnorm.onnx._session import SessionOptions, SessionOptionsLike
from fastnorm.onnx._switching.patching import Method, original, public_methods, replace
from fastnorm.onnx.reader.ort_values import is_from_onnx_runtime, onnx_runtime
from fastnorm.onnx.reader.probes import copy_by_probe, set_attributes

if TYPE_CHECKING:
    import onnxruntime

# These were made since `switch`, and only their attributes have been set.
_plain: WeakSet[object] = WeakSet()


def simplified(options: onnxruntime.SessionOptions) -> SessionOptionsLike:
    return SessionOptions(options.intra_op_num_threads) if options in _plain else options


def snapshot(options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions | None:
    """Return options that the program cannot change, as it may its own for the next session."""
    if options is None or not is_from_onnx_runtime(options):
        return options
    if options not in _plain:
        return copy_by_probe(options)
    kind = onnx_runtime().C.SessionOptions
    names = [name for name, member in vars(kind).items() if isinstance(member, property) and member.fset]
    set_attributes(copy := kind(), {name: getattr(options, name) for name in names})
    return copy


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
