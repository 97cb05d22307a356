"""Imports that need care: those put off until first use, and one with a side effect."""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING

from fastnorm._platform.forks import fork_safe_lock

_loading = fork_safe_lock()


def load(name: str) -> ModuleType:
    """Import a module. A fork waits for it, since the child would wait for ever on a half-loaded one."""
    with _loading:
        return importlib.import_module(name)


def _load_leaving_unset(name: str, variable: str) -> ModuleType:
    was_set, module = variable in os.environ, load(name)
    if not was_set:
        os.environ.pop(variable, None)
    return module


if TYPE_CHECKING:
    import threadpoolctl as threadpoolctl
else:
    threadpoolctl = _load_leaving_unset("threadpoolctl", "KMP_DUPLICATE_LIB_OK")
