"""Type hints by which a function gives a Tensor if any input is one, and otherwise an array."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol, TypeAlias, TypeVar

import numpy as np

from fastnorm.operand.syntax import Operand

if TYPE_CHECKING:
    import typing_extensions  # checkers bring their own

    Array = typing_extensions.TypeVar("Array", bound=Operand | np.ndarray, default=np.ndarray)
else:
    Array = TypeVar("Array", bound=Operand | np.ndarray)


# NumPy's ArrayLike would take Tensors too, and leave Array unsolved. So other libraries' arrays are known by
# what a Tensor lacks.
class _Prioritized(Protocol):
    @property
    def __array_priority__(self) -> object: ...


class _Interfaced(Protocol):
    @property
    def __array_interface__(self) -> object: ...


class _Standard(Protocol):
    def __array_namespace__(self) -> object: ...


Input: TypeAlias = (
    Array | np.ndarray | np.generic | float | Sequence[object] | _Prioritized | _Interfaced | _Standard
)
