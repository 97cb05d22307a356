"""Errors that both ONNX Runtime's callers and fastnorm's catch."""

from functools import cache

from fastnorm.onnx.reader.ort_values import onnx_runtime


def onnx_runtime_error(name: str) -> type[Exception]:
    return getattr(onnx_runtime().C, name)


@cache
def _joint_class(theirs: type, ours: type) -> type[Exception]:
    def reduce(error: Exception) -> tuple[object, ...]:
        # A worker's error is pickled on its way to the parent, and this class has no name to be found by.
        return joint_error, (theirs, ours, str(error))

    bases = (ours,) if issubclass(ours, theirs) else (theirs,) if issubclass(theirs, ours) else (theirs, ours)
    # Some errors, such as NumPy's MemoryError, are not made from a message.
    methods = {"__init__": Exception.__init__, "__str__": Exception.__str__, "__reduce__": reduce}
    return type(theirs.__name__, bases, {"__module__": theirs.__module__, **methods})


def joint_error(theirs: type[Exception], ours: type[Exception], message: str) -> Exception:
    """Return an instance of both classes."""
    classes: tuple[type, type] = theirs, ours
    return _joint_class(*classes)(message)


def from_both(theirs: Exception, ours: Exception) -> Exception:
    """Return what to raise where both runtimes refuse. Some programs read ONNX Runtime's message."""
    if not type(theirs).__module__.startswith("onnxruntime"):
        return theirs
    return joint_error(type(theirs), type(ours), f"{str(theirs).rstrip()}\nfastnorm: {ours}")
