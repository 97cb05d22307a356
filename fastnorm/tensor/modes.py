"""What the current thread is doing: recording gradients, tracing a function, or neither."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Watch:
    """The Tensors and Modules that a trace read, each with the state that it had then."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[Any, Any]] = {}

    def add(self, subject: Any) -> None:
        # Holding a Tensor's array makes it shared, so any write gives the Tensor another.
        self._seen.setdefault(id(subject), (subject, subject._state()))

    def subjects(self) -> list[Any]:
        return [subject for subject, _ in self._seen.values()]

    def unchanged(self) -> bool:
        return all(subject._state() is state for subject, state in self._seen.values())

    def wants_gradients(self) -> bool:
        return any(getattr(subject, "requires_grad", False) for subject in self.subjects())


class _Modes(threading.local):
    recording = True
    watch: Watch | None = None


modes = _Modes()


def watched(subject: Any) -> None:
    if modes.watch is not None:
        modes.watch.add(subject)


@contextmanager
def setting(name: str, value: Any) -> Iterator[None]:
    before = getattr(modes, name)
    setattr(modes, name, value)
    try:
        yield
    finally:
        setattr(modes, name, before)


def no_grad() -> Any:
    """Return a context, also a decorator, in which this thread records no gradients.

    Examples
    --------
    >>> w = fn.Tensor(np.ones(2), requires_grad=True)
    >>> with fn.no_grad():
    ...     w -= 0.5
    """
    return setting("recording", False)


def when_known(action: Callable[..., None], *values: Any) -> None:
    """Call ``action(*arrays)`` now or, for traced values, after every run of the compiled function."""
    if hasattr(values[0], "_after_each_run"):
        values[0]._after_each_run(action, values)
    else:
        action(*(getattr(value, "_array", value) for value in values))
