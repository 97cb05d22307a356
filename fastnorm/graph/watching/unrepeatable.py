"""Finds whether a trace used what is different at every call: random numbers, clocks and files."""

import pickle
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import BuiltinFunctionType, FrameType, FunctionType, ModuleType

DRAWS = "draws random numbers"
MAY_READ = "may read a clock, a file or random numbers"
# A function that can reach none of these modules has no way to the calls below.
_SUSPECT_MODULES = (
    *("time", "datetime", "_datetime", "timeit", "uuid", "random", "secrets", "numpy.random"),
    *("io", "_io", "os", "posix", "nt", "pathlib", "numpy.lib._npyio_impl"),
    *("genericpath", "posixpath", "ntpath", "glob"),
)
_SUSPECT_NUMPY = {"load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
_CLOCKS = "time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime"
_CALLS = {
    **{f"{name}{unit}": "reads a clock" for name in _CLOCKS for unit in ("", "_ns")},
    **dict.fromkeys(("now", "utcnow", "today", "localtime", "gmtime", "times"), "reads a clock"),
    **dict.fromkeys(("urandom", "getrandom"), DRAWS),
    **dict.fromkeys(("read", "readline", "readlines", "readinto", "fromfile", "open"), "reads a file"),
    **dict.fromkeys(("getvalue", "stat", "lstat", "access", "listdir", "scandir"), "reads a file"),
}
# Their code draws from no shared generator, but for the suspects and for Modules that say so.
_NEVER_DRAWING = {
    *("numpy", "fastnorm", "builtins", "math", "functools", "types", "collections"),
    *("logging", "threading", "_thread"),
}
# What these read does not come back to the function.
_BYSTANDERS = {
    "logging",
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "linecache",
    "tokenize",
}


def _module_of(value: object) -> str:
    if isinstance(value, ModuleType):
        return str(vars(value).get("__name__"))
    if isinstance(value, BuiltinFunctionType) and value.__module__ is None:
        return _module_of(value.__self__)
    # Cython's functions are of a type that each of its releases makes anew.
    has_own = isinstance(value, type | FunctionType | BuiltinFunctionType) or "cython" in type(value).__name__
    return str((value if has_own else type(value)).__module__)


def is_suspect(value: object) -> bool:
    """Return whether a function, class, module or object may lead to a clock, a file or entropy."""
    module = _module_of(value)
    if module == "numpy":
        return getattr(value, "__name__", None) in _SUSPECT_NUMPY
    return any(module == suspect or module.startswith(f"{suspect}.") for suspect in _SUSPECT_MODULES)


def may_draw(value: object) -> bool:
    """Return whether code that cannot be searched, of a library or in C, may draw random numbers."""
    return _module_of(value).partition(".")[0] not in _NEVER_DRAWING or is_suspect(value)


def is_generator(kind: type) -> bool:
    """Return whether the class's objects are random number generators whose state can be read."""
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return any(
        base.__name__ in ("Generator", "RandomState", "BitGenerator", "SeedSequence")
        and base.__module__.startswith(("numpy.random", "torch"))
        for base in kind.__mro__
    )


def _state(generator: object) -> object:
    if isinstance(generator, random.Random):
        return generator.getstate()
    if type(generator).__module__.startswith("torch"):
        return generator.get_state().numpy().tobytes()  # type: ignore[attr-defined]
    return pickle.dumps(generator)


def _shared_generators() -> list[object]:
    """Return the generators behind `random`, `np.random` and PyTorch, which any library may call."""
    found = [
        getattr(getattr(sys.modules.get(module), "random", None), "__self__", None)
        for module in ("random", "numpy.random")
    ]
    found.append(getattr(sys.modules.get("torch"), "default_generator", None))
    return [generator for generator in found if is_generator(type(generator))]


class Unrepeatable:
    """`reason` says what a trace did that no plan can repeat, if anything."""

    def __init__(self) -> None:
        self.reason: str | None = None
        # Whether the function can reach code that may draw from a shared generator.
        self.may_draw = False
        self._states: dict[int, tuple[object, object]] = {}
        self._has_suspect = self._is_tracing = self._is_listening = False

    def add_generator(self, generator: object) -> None:
        if id(generator) not in self._states:
            self._states[id(generator)] = generator, _state(generator)

    def add_suspect(self) -> None:
        """Listen to the trace's calls, which tells a clock that is read from one that is only mentioned."""
        self._has_suspect = True
        if not self._is_tracing or self._is_listening:
            return
        if sys.getprofile() is None:
            self._is_listening = True
            sys.setprofile(self._hear)
        else:
            # A profiler has the hook, and keeps it.
            self.reason = MAY_READ

    def _hear(self, frame: FrameType, event: str, function: object) -> None:
        if event == "c_call" and (reason := _CALLS.get(getattr(function, "__name__", ""))):
            caller = str(frame.f_globals.get("__name__")).partition(".")[0]
            if caller not in _BYSTANDERS and caller != "fastnorm" and is_suspect(function):
                self.reason = reason

    @contextmanager
    def tracing(self) -> Iterator[None]:
        shared = [(generator, _state(generator)) for generator in _shared_generators()]
        has_other_threads = threading.active_count() > 1
        self._is_tracing = True
        if self._has_suspect:
            self.add_suspect()
        try:
            yield
        finally:
            self._is_tracing = False
            if self._is_listening and sys.getprofile() == self._hear:
                sys.setprofile(None)
        # A generator that is new was imported by the trace, and may have been drawn from.
        is_new = len(_shared_generators()) > len(shared)
        if has_other_threads and not self.may_draw:
            # Any draw from a shared generator was another thread's.
            is_new, shared = False, []
        if is_new or any(
            _state(generator) != before for generator, before in (*shared, *self._states.values())
        ):
            self.reason = DRAWS
        self._states.clear()
