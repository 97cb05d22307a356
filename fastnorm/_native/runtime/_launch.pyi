from collections.abc import Sequence

import numpy as np

from fastnorm.arrays.region import Region

MOST_AXES: int
MOST_VIEWS: int
MOST_NUMBERS: int

def element_type(dtype: np.dtype) -> int: ...
def launch_flat(
    kernel: int,
    arrays: Sequence[np.ndarray | Region | None],
    numbers: Sequence[int] = (),
    reals: Sequence[float] = (),
    program: np.ndarray | None = None,
) -> None: ...
def flatten(
    call: tuple[object, ...], program_views: Sequence[object] = ()
) -> tuple[list[np.ndarray | Region | None], list[int], list[float]]: ...
def launch(
    binder: int,
    call: tuple[object, ...],
    program: np.ndarray | None = None,
    program_views: Sequence[object] = (),
) -> None: ...
