"""The dtypes that ONNX's numbers for element types stand for."""

from functools import lru_cache

import numpy as np
import onnx

from fastnorm.arrays.arguments import is_real


@lru_cache(64)
def element_type(code: int) -> np.dtype | None:
    """Return the dtype of a TensorProto code, or None for a type that fastnorm does not compute in."""
    dtype = (
        onnx.helper.tensor_dtype_to_np_dtype(code) if code in onnx.helper.get_all_tensor_dtypes() else None
    )
    return dtype if dtype is not None and is_real(dtype) else None


def is_known_type(code: int) -> bool:
    return element_type(code) is not None
