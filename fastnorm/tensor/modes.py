"""What the current thread is doing: recording gradients, tracing a function, or neither."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from contextlib import _GeneratorContextManager

    from fastnorm.tensor.watch import Watch


class _Modes(threading.local):
    recording = True
    has_recorded = False  # set by every entry of the tape
    learning = False  # within a Module that was given a Tensor
    watch: Watch | None = None  # of the trace


modes = _Modes()


@contextmanager
def setting(name: str, value: object) -> Iterator[None]:
    before = getattr(modes, name)
    setattr(modes, name, value)
    try:
        yield
    finally:
        setattr(modes, name, before)


def no_grad() -> _GeneratorContextManager[None]:
    """Stop this thread from recording gradients, within a ``with`` block or a decorated function.

    Returns
    -------
    context manager
        It also serves as a decorator.

    Examples
    --------
    >>> w = fn.Tensor(np.ones(2), requires_grad=True)
    >>> with fn.no_grad():
    ...     (w * 2).requires_grad
    False
    """
    return setting("recording", False)


def when_known(action: Callable[..., None], *values: object) -> None:
    """Call ``action(*arrays)`` now or, for traced values, after every run of the compiled function."""
    if hasattr(values[0], "_after_each_run"):
        values[0]._after_each_run(action, values)
    else:
        action(*(getattr(value, "_array", value) for value in values))
