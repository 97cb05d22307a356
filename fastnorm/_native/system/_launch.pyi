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
