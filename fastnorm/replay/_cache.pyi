from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum

import numpy as np

class Place(IntEnum):
    CONSTANT = -1
    WORKSPACE = -2

def forget() -> None: ...

class Maker: ...

class Constant(Maker):
    def __init__(self, value: object) -> None: ...

class Composed(Maker):
    def __init__(self, function: Callable[..., object], places: Iterable[int]) -> None: ...

class ArrayLike(Maker):
    def __init__(self, model: np.ndarray, base: int = -1, offset: int = 0) -> None: ...

class RecordedJob:
    def __init__(
        self,
        binder: int,
        views: Sequence[tuple[np.ndarray, int, int] | None],
        numbers: Sequence[int],
        reals: Sequence[float],
        program: np.ndarray | None,
    ) -> None: ...

class Replay:
    def __init__(
        self,
        makers: Iterable[Maker],
        jobs: Iterable[RecordedJob],
        constants: Iterable[np.ndarray],
        workspace_bytes: int,
        result: int,
        gives_scalar: bool,
    ) -> None: ...
    def run(self, values: list[object]) -> object: ...

class CachedFunction:
    hits: int
    def __init__(
        self, function: Callable[..., object], record: Callable[..., tuple[object, Replay | None]]
    ) -> None: ...
    def __call__(self, *arguments: object, **keywords: object) -> object: ...
