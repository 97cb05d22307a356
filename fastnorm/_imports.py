"""Imports that need care: those put off until first use, and one with a side effect."""

import importlib

# A fork takes locks in the reverse order of their hooks. It must take ours before logging's, which a
# module that is being loaded may be waiting for.
import logging  # noqa: F401
import os
import threading
from typing import Any

_loading = threading.RLock()
os.register_at_fork(
    before=_loading.acquire, after_in_parent=_loading.release, after_in_child=_loading.release
)


def load(name: str) -> Any:
    """Import a module. A fork waits for it, since the child would wait for ever on a half-loaded one."""
    with _loading:
        return importlib.import_module(name)


def _leaving_unset(variable: str, name: str) -> Any:
    was_set, module = variable in os.environ, load(name)
    if not was_set:
        os.environ.pop(variable, None)
    return module


threadpoolctl = _leaving_unset("KMP_DUPLICATE_LIB_OK", "threadpoolctl")
