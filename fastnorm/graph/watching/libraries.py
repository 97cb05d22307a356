"""Tells the code of libraries from the user's, and says what their objects may read."""

import functools
import os
import sys

# Their code reads none of the user's variables, and leads to most of the process.
_LIBRARIES = sys.stdlib_module_names | {
    *("fastnorm", "numpy", "scipy", "ml_dtypes", "torch", "jax", "jaxlib", "pandas", "PIL", "matplotlib"),
    *("pytest", "_pytest"),
}
# The methods of a library's object may read any of its attributes. Those of these packages give back none.
PASSIVE = {
    *("builtins", "abc", "typing", "types", "argparse", "enum", "re", "pathlib", "logging", "io", "_io"),
    *("threading", "_thread", "concurrent", "asyncio", "multiprocessing", "fastnorm", "pytest", "_pytest"),
}
# The exceptions: the state of an Event, of a Future and of a value that processes share.
STATE = {"threading": ("_flag",), "concurrent": ("_state", "_result"), "multiprocessing": ("_obj",)}


@functools.lru_cache(4096)
def is_library(module: object) -> bool:
    package = str(module).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _LIBRARIES
    # A user's module may have the name of a standard one.
    file = getattr(sys.modules.get(package), "__file__", None)
    return not (file and file.endswith(".py")) or file.startswith(os.path.dirname(os.__file__))


def is_active(kind: type) -> bool:
    """Return whether a class has a library's methods, which may read any attribute."""
    return any(
        is_library(base.__module__)
        and base.__module__.partition(".")[0] not in PASSIVE
        and base.__module__ != "collections.abc"
        for base in kind.__mro__
    )
