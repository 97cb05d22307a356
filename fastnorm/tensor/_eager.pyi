from collections.abc import Sequence
from types import FrameType
from typing import Any, TypeGuard, TypeVar

import numpy as np

from fastnorm.operators.base import Operator, Options
from fastnorm.tensor.callers import Origin
from fastnorm.tensor.tape import Source
from fastnorm.tensor.tensor import Tensor

_Method = TypeVar("_Method")

def set_tensor_type(kind: type[Tensor]) -> None: ...
def is_tensor(value: object) -> TypeGuard[Tensor]: ...
def fresh(array: np.ndarray, owned: bool = True, source: Source | None = None) -> Tensor: ...
def user_frame(through_layers: bool = True) -> FrameType | None: ...
def origin_of_view(whole: object, origin_of_whole: Origin | None) -> Origin | None: ...

class TapeEntry:
    operator: Operator[object]
    options: object
    inputs: Sequence[np.ndarray]
    sources: Sequence[Source | None]
    result: np.ndarray | tuple[np.ndarray, ...] | None
    saved: object
    number: int
    def __init__(
        self,
        operator: Operator[Options],
        options: Options,
        inputs: Sequence[np.ndarray | None],
        sources: Sequence[Source | None],
        result: np.ndarray | tuple[np.ndarray, ...],
        saved: object = None,
    ) -> None: ...
    def release(self) -> None: ...

def no_gradient(name: str) -> TypeError: ...
def apply(
    self: Tensor,
    operator: Operator[Options],
    inputs: Sequence[object],
    options: Options,
    prepared: object = None,
) -> Any: ...
def unary(general: _Method, operator: Operator[None], ufunc: np.ufunc) -> _Method: ...
def binary(
    general: _Method, operator: Operator[None], ufunc: np.ufunc, is_reflected: bool = False
) -> _Method: ...
def reduction(general: _Method, operator: object, ufunc: np.ufunc, averages: bool = False) -> _Method: ...
def indexing(general: _Method) -> _Method: ...
def reshaping(general: _Method) -> _Method: ...
def reversing(general: _Method) -> _Method: ...
def squaring(general: _Method, square: object) -> _Method: ...
