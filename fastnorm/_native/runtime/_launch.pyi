from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_AXES: int
MOST_VIEWS: int
MOST_NUMBERS: int

def element_type(dtype: np.dtype) -> int: ...
def launch(
    kernel: int,
    arrays: Sequence[Any],
    numbers: Sequence[Any] = (),
    reals: Sequence[float] = (),
    program: np.ndarray | None = None,
) -> None: ...
def flatten(
    call: tuple[object, ...], program_views: Sequence[object] = ()
) -> tuple[list[Any], list[int], list[float]]: ...
def submit(
    binder: int,
    call: tuple[object, ...],
    program: np.ndarray | None = None,
    program_views: Sequence[object] = (),
) -> None: ...
