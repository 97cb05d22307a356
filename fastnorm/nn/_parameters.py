"""What the layers' constructors share."""

import numpy as np
from numpy.typing import DTypeLike

from fastnorm import _imports
from fastnorm.arrays.arguments import FLOAT32, Shape, is_float
from fastnorm.tensor.tensor import Tensor


def parameter_type(layer: str, device: object, dtype: DTypeLike | None) -> np.dtype:
    if device is not None and str(device) != "cpu":
        raise ValueError(f"{layer}: device must be None or 'cpu', not {device!r}")
    found = FLOAT32 if dtype is None else np.dtype(dtype)
    if not is_float(found):
        raise TypeError(f"{layer}: dtype must be float16, bfloat16, float32 or float64, not {found}")
    return found


def filled(shape: Shape | int, value: float, dtype: np.dtype, wanted: bool = True) -> Tensor | None:
    return Tensor(np.full(shape, value, dtype), requires_grad=True) if wanted else None


def uniform(shape: Shape | int, fan_in: float, dtype: np.dtype) -> Tensor:
    """PyTorch's initial weights, from NumPy's global generator so that ``np.random.seed`` fixes them."""
    values = _imports.load("numpy.random").uniform(-1, 1, shape)
    return Tensor((values / fan_in**0.5).astype(dtype), requires_grad=True)
