"""Tells the user what runs where."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import TypeVar

_Result = TypeVar("_Result")

log = logging.getLogger("fastnorm.torch")
# The lines of the `explain` that is under way.
listener: ContextVar[list[str] | None] = ContextVar("listener", default=None)


def note_fallback(line: str) -> None:
    if (lines := listener.get()) is not None:
        lines.append(f"in PyTorch: {line}")


def reported(function: Callable[..., _Result], fallbacks: Iterable[str]) -> Callable[..., _Result]:
    """`fallbacks` say what the function leaves to PyTorch, and why."""
    lines = [line if count == 1 else f"{line} ({count} times)" for line, count in Counter(fallbacks).items()]
    for line in lines:
        log.info("in PyTorch: %s", line)

    def run(*arguments: object) -> _Result:
        for line in lines:
            note_fallback(line)
        return function(*arguments)

    return run


def explain(compiled: Callable[..., object], /, *arguments: object, **keywords: object) -> str:
    """Call what ``torch.compile`` returned, and describe how it ran.

    First come the lines that begin with ``in PyTorch:``, for all that fell back, each with its reason.
    The steps of fastnorm's plans follow.

    Examples
    --------
    .. code-block:: python

        model = torch.compile(torch.nn.Linear(4, 2).eval(), backend="fastnorm")
        with torch.no_grad():
            print(fastnorm.torch.explain(model, torch.ones(3, 4)))
    """
    lines: list[str] = []
    token = listener.set(lines)
    try:
        compiled(*arguments, **keywords)
    finally:
        listener.reset(token)
    lines.sort(key=lambda line: not line.startswith("in PyTorch:"))
    return "\n".join(lines) or "in PyTorch: all of it: no graph with fastnorm as its backend ran"
