"""Arrays over addresses and ONNX Runtime's OrtValues, and OrtValues over arrays."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import TYPE_CHECKING, TypeGuard

import numpy as np
from onnx import TensorProto

from fastnorm import _imports
from fastnorm.onnx.element_types import element_type

if TYPE_CHECKING:
    from onnxruntime import OrtValue

_MODULE = "onnxruntime.capi.onnxruntime_inference_collection"


def onnx_runtime() -> ModuleType:
    """Return the module of ONNX Runtime's classes. Its `C` is the native one."""
    return _imports.load(_MODULE)


def is_from_onnx_runtime(value: object) -> bool:
    return any(kind.__module__.startswith("onnxruntime.") for kind in type(value).__mro__)


def is_ort_value(value: object) -> TypeGuard[OrtValue]:
    return hasattr(value, "is_tensor") and is_from_onnx_runtime(value)


def array_at(address: int, dtype: np.dtype, shape: Sequence[int], owner: object = None) -> np.ndarray:
    """Return an array in C order, which keeps `owner` alive."""
    if 0 in shape:  # its address may be null
        return np.empty(shape, dtype)
    interface = {"data": (address, False), "shape": tuple(shape), "typestr": dtype.str, "version": 3}
    array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))
    # The interface has no name for bfloat16.
    return array.view(dtype) if dtype.kind == "V" else array


def array_of(value: OrtValue, name: str) -> np.ndarray:
    """``OrtValue.numpy`` has no bfloat16, and is a copy in older releases."""
    if not is_ort_value(value):
        raise TypeError(f"{name!r} must be an OrtValue, not {type(value).__name__}")
    dtype = element_type(value.element_type()) if value.has_value() and value.is_tensor() else None
    if dtype is None or value.device_name().lower() != "cpu":
        raise ValueError(f"the OrtValue for {name!r} must be a tensor of numbers on the CPU")
    return array_at(value.data_ptr(), dtype, value.shape(), value)


def ort_value_over(array: np.ndarray) -> OrtValue:
    """The caller must keep the array's memory alive."""
    kind = onnx_runtime().OrtValue
    if array.dtype.kind == "V":
        return kind.ortvalue_from_numpy_with_onnx_type(array, TensorProto.BFLOAT16)
    return kind.ortvalue_from_numpy(array)


def ort_value_of(array: np.ndarray) -> OrtValue:
    """The native value owns the array or a copy of it, so its views and bindings may outlive the wrapper."""
    runtime, kind = onnx_runtime(), array.dtype.kind
    # NumPy does not export bfloat16. Older releases of ONNX Runtime import no bools, or nothing at all.
    if kind not in "Vb" and hasattr(runtime.C.OrtValue, "from_dlpack"):
        return runtime.OrtValue(runtime.C.OrtValue.from_dlpack(array.__dlpack__()))
    element = TensorProto.BFLOAT16 if kind == "V" else array.dtype.type
    value = runtime.OrtValue.ortvalue_from_shape_and_type(array.shape, element)
    array_of(value, "output")[...] = array
    return value
