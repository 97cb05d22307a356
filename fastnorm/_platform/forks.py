"""Hooks around ``fork``. On a system without it, they are never called."""

# A fork takes locks in the reverse order of their hooks. It must take ours before logging's, which a
# module that is being loaded may be waiting for.
import logging  # noqa: F401
import os
import threading
from collections.abc import Callable

Hook = Callable[[], object]


def on_fork(
    *, before: Hook | None = None, in_parent: Hook | None = None, in_child: Hook | None = None
) -> None:
    hooks = {"before": before, "after_in_parent": in_parent, "after_in_child": in_child}
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**{moment: hook for moment, hook in hooks.items() if hook})


def fork_safe_lock() -> threading.RLock:
    """Return a lock that a fork waits for, so that no child finds it held by a thread that it lacks."""
    lock = threading.RLock()
    on_fork(before=lock.acquire, in_parent=lock.release, in_child=lock.release)
    return lock
