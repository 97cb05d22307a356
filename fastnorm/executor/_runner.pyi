from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastnorm.runtime.budget import Budget

OPERATIONS: dict[str, int]
KINDS: dict[str, int]
write_numbers: int

class Routine:
    def __init__(
        self,
        registers: np.ndarray,
        symbols: np.ndarray,
        tape: np.ndarray,
        addresses: np.ndarray,
        events: np.ndarray,
        ports: np.ndarray,
        steps: np.ndarray,
        code: np.ndarray,
        reals: np.ndarray,
        input_types: tuple[np.dtype, ...],
        output_types: tuple[np.dtype, ...],
        functions: Sequence[tuple[Callable[[list[Any], list[int]], None], Sequence[np.dtype | None]]],
        origins: Sequence[Callable[[Exception], Exception] | None],
        kept: object,
    ) -> None: ...
    def fits(self, arrays: Sequence[Any]) -> bool: ...
    def peak_bytes(self, arrays: Sequence[Any]) -> float | None: ...
    def run(
        self,
        arrays: Sequence[Any],
        budget: Budget | None = None,
        seconds: np.ndarray | None = None,
        rehearsed_threads: int = 0,
    ) -> list[np.ndarray] | None: ...
