from collections.abc import Callable, Sequence

import numpy as np

from fastnorm.executor.recorder import PythonStep
from fastnorm.executor.signatures.base import Binder
from fastnorm.executor.signatures.runner import WriteNumbersCall
from fastnorm.runtime.budget import Budget

OPERATIONS: dict[str, int]
STEP_KINDS: dict[str, int]
write_numbers: Binder[WriteNumbersCall]

class Routine:
    def __init__(
        self,
        registers: np.ndarray,
        symbols: np.ndarray,
        instructions: np.ndarray,
        addresses: np.ndarray,
        events: np.ndarray,
        ports: np.ndarray,
        steps: np.ndarray,
        code: np.ndarray,
        reals: np.ndarray,
        input_types: tuple[np.dtype, ...],
        output_types: tuple[np.dtype, ...],
        functions: Sequence[tuple[PythonStep, Sequence[np.dtype | None]]],
        restaters: Sequence[Callable[[Exception], Exception] | None],
        kept_alive: object,
    ) -> None: ...
    def fits(self, arrays: Sequence[object]) -> bool: ...
    def peak_bytes(self, arrays: Sequence[object]) -> float | None: ...
    def run(
        self,
        arrays: Sequence[object],
        budget: Budget | None = None,
        seconds: np.ndarray | None = None,
        simulated_threads: int = 0,
        targets: list[np.ndarray | None] | None = None,
        presents: dict[int, int] | None = None,
        check: Callable[[], None] | None = None,
    ) -> list[np.ndarray] | None: ...
