"""Reads tensors, from the model's own file or from files beside it."""

import math
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import onnx

from fastnorm._native.system import _pool
from fastnorm.onnx._wire import Span
from fastnorm.onnx.translations.shapes import element_type
from fastnorm.onnx.translations.table import require


def _weights_file(location: str, model: Path) -> Path:
    """A model hub's cache links the model and its weights into one folder, which is the model's too."""
    folders = model.parent.resolve(), model.resolve().parent
    require(
        not os.path.isabs(location) and Path(os.path.normpath(location)).parts[:1] != (os.pardir,),
        f"its weights file {location!r} is outside the model's folder",
    )
    path = next((folder / location for folder in folders if os.path.exists(folder / location)), None)
    if path is None:
        raise FileNotFoundError(f"the model's weights file is missing: {model.parent / location}")
    path = path.resolve()
    require(
        any(map(path.is_relative_to, folders)),
        f"its weights file {location!r} is not allowed: it links to a file outside the model's folder",
    )
    require(path.is_file(), f"its weights file {location!r} is not allowed: it is not a regular file")
    return path


def array_of(tensor: onnx.TensorProto, model: Path | None) -> np.ndarray:
    """`model` is the path that the model was loaded by."""
    if not onnx.external_data_helper.uses_external_data(tensor):
        return onnx.numpy_helper.to_array(tensor)
    place = onnx.external_data_helper.ExternalDataInfo(tensor)
    if model is None:
        raise ValueError(
            f"its weights are in the external file {place.location!r}, so it must be loaded by its path"
        )
    path, dtype = _weights_file(place.location, model), element_type(tensor.data_type)
    if dtype is None:
        # Only its type matters: the model is about to be refused for it.
        return np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
    start, size = place.offset or 0, math.prod(tensor.dims) * dtype.itemsize
    require(
        min(tensor.dims, default=0) >= 0
        and (place.length or size) == size
        and 0 <= start <= path.stat().st_size - size,
        f"its weights file {place.location!r} is truncated or damaged: it does not hold {tensor.name!r}",
    )
    with path.open("rb") as file:
        return _read(file, start, tensor, dtype)


def _read(file: Any, start: int, tensor: onnx.TensorProto, dtype: np.dtype) -> np.ndarray:
    """The model keeps no hold on its files, which may change or go."""
    array = _pool.empty(tuple(tensor.dims), dtype)
    file.seek(start)
    is_whole = file.readinto(array.reshape(-1).view(np.uint8)) == array.nbytes
    require(is_whole, f"the data of {tensor.name!r} is truncated")
    return array


def lifted_array(tensor: onnx.TensorProto, file: BinaryIO, span: Span) -> np.ndarray | None:
    """The tensor's data is that span of the model's own file."""
    if onnx.external_data_helper.uses_external_data(tensor):
        return None
    if (dtype := element_type(tensor.data_type)) is None:
        return np.empty(0)  # the model is about to be refused for its type
    require(
        min(tensor.dims, default=0) >= 0 and math.prod(tensor.dims) * dtype.itemsize == span.size,
        f"the data of {tensor.name!r} does not fit its shape",
    )
    return _read(file, span.start, tensor, dtype)
