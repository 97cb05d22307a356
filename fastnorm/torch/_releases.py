"""The releases of PyTorch that the backend serves."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

OLDEST, NEWEST = (2, 6), (2, 14)


def _unserved(problem: str) -> str:
    oldest, newest = (".".join(map(str, release)) for release in (OLDEST, NEWEST))
    return f"fastnorm's backend serves PyTorch {oldest} to {newest}, and {torch.__version__} {problem}"


@contextmanager
def naming_releases() -> Iterator[None]:
    """Refuse an older release. A newer one is tried, and is named as the cause if a name or call fails."""
    release = tuple(map(int, torch.__version__.split(".")[:2]))
    if release < OLDEST:
        raise ImportError(_unserved("is too old"))
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        if release <= NEWEST:
            raise
        raise ImportError(_unserved(f"differs from them: {error}")) from error
