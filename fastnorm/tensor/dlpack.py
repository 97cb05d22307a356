"""DLPack with bfloat16, which NumPy lacks: it passes through NumPy as uint16."""

import ctypes
from typing import Any

import numpy as np

from fastnorm import _imports
from fastnorm.arrays.arguments import is_float

_UINT, _BFLOAT = 1, 4
_POINTER = ctypes.sizeof(ctypes.c_void_p)
# From dlpack.h. A DLTensor's dtype follows its data, device and ndim. In a versioned capsule,
# a version, a context, a deleter and flags come first.
_DTYPE_OFFSETS = {b"dltensor": _POINTER + 12, b"dltensor_versioned": 16 + 3 * _POINTER + 12}
_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _relabel(capsule: object, old: int, new: int) -> bool:
    """Change the type code of 16-bit elements, if it is `old`."""
    name = _name_of(capsule)
    if name not in _DTYPE_OFFSETS:
        return False
    code_and_bits = (ctypes.c_uint8 * 2).from_address(_pointer_of(capsule, name) + _DTYPE_OFFSETS[name])
    if found := list(code_and_bits) == [old, 16]:
        code_and_bits[0] = new
    return found


class _AsBits:
    def __init__(self, source: Any) -> None:
        self._source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: object) -> Any:
        capsule = self._source.__dlpack__(**options)
        self.is_bfloat16 = _relabel(capsule, _BFLOAT, _UINT)
        return capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._source.__dlpack_device__()


def imported(value: Any) -> Any:
    """An array on the memory of another library's tensor. Anything else comes back as it is."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return value
    array = np.from_dlpack(bits := _AsBits(value))
    if not bits.is_bfloat16:
        return array
    # Only now, since it is slow to import.
    return array.view(_imports.load("ml_dtypes").bfloat16)


def exported(array: np.ndarray, **options: Any) -> object:
    if not (array.dtype.kind == "V" and is_float(array.dtype)):
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _relabel(capsule, _UINT, _BFLOAT)
    return capsule
