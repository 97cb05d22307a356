"""Reads tensors, from the model's own file or from files beside it."""

import io
import math
import os
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import BinaryIO, Self

import numpy as np
import onnx

from fastnorm._native.runtime import _pool
from fastnorm._platform.files import read_at
from fastnorm.arrays.arguments import FLOAT32
from fastnorm.graph.translating import require
from fastnorm.launch.matmul.narrowing import FEWEST_NARROW, GLANCE, half_type_of, narrow
from fastnorm.onnx.element_types import element_type
from fastnorm.onnx.reader.nibbles import NIBBLE_TYPES, Nibbles
from fastnorm.onnx.reader.wire import SMALLEST_LIFTED, Span
from fastnorm.runtime.threads import get_num_threads

# Most of the time goes to page faults, which a few threads share well.
_CHUNK, _MOST_THREADS = 8 << 20, 8
# So many floats at a time are read into the second cache, and narrowed from there.
_NARROWED_AT_ONCE = 1 << 16
# Some models have a file for each weight.
_MOST_OPEN = 32


def _weights_file(location: str, folders: Sequence[Path]) -> Path:
    require(
        not os.path.isabs(location) and Path(os.path.normpath(location)).parts[:1] != (os.pardir,),
        f"its weights file {location!r} is outside the model's folder",
    )
    path = next((folder / location for folder in folders if os.path.exists(folder / location)), None)
    if path is None:
        raise FileNotFoundError(f"the model's weights file is missing: {folders[0] / location}")
    path = path.resolve()
    require(
        any(map(path.is_relative_to, folders)),
        f"its weights file {location!r} is not allowed: it links to a file outside the model's folder",
    )
    require(path.is_file(), f"its weights file {location!r} is not allowed: it is not a regular file")
    return path


def _misfit(tensor: onnx.TensorProto) -> str:
    return f"the data of {tensor.name!r} does not fit its shape"


def _embedded_array(tensor: onnx.TensorProto) -> np.ndarray:
    data, dims, dtype = tensor.raw_data, tensor.dims[:], element_type(tensor.data_type)
    if dtype is None or tensor.HasField("segment"):
        return onnx.numpy_helper.to_array(tensor)
    try:
        if not dims or min(dims) >= 0:
            if data and len(data) == math.prod(dims) * dtype.itemsize:
                return np.ndarray(dims, dtype, data)
            if dtype == FLOAT32 and not tensor.HasField("raw_data"):
                return np.array(tensor.float_data, dtype).reshape(dims)
        return onnx.numpy_helper.to_array(tensor)
    except ValueError:
        raise ValueError(_misfit(tensor)) from None


def _fill(name: str, memory: np.ndarray, file: BinaryIO, start: int) -> None:
    while memory.size:
        if isinstance(file, io.BytesIO):
            file.seek(start)
            count = file.readinto(memory.data)
        else:
            count = read_at(file.fileno(), memory.data, start)
        require(count, f"the data of {name!r} is truncated")
        memory, start = memory[count:], start + count


def _likely_half_type(tensor: onnx.TensorProto, file: BinaryIO, start: int) -> np.dtype | None:
    """Glance at the middle of a large float32 matrix, since a table often starts with a row of zeros."""
    size = math.prod(dims := tensor.dims[:])
    if tensor.data_type != onnx.TensorProto.FLOAT or len(dims) != 2 or size < FEWEST_NARROW:
        return None
    sample = np.empty(GLANCE, FLOAT32)
    _fill(tensor.name, sample.view(np.uint8), file, start + size // 2 * FLOAT32.itemsize)
    return half_type_of(sample)


class TensorReader:
    """Threads fill the large arrays while the graph is read, and are done when the ``with`` block ends.

    `model` is the model's path. A model keeps no hold on its files, which may change or go.

    A float32 matrix that a half type holds exactly is read in that type, and its own array is left empty.
    `narrowed` has both, by the id of that array.
    """

    def __init__(self, model: Path | None) -> None:
        # A model hub's cache links the model and its weights into one folder, which is the model's too.
        self.folders = [model.parent.resolve(), model.resolve().parent] if model else []
        self._files: dict[str, BinaryIO] = {}
        self._chunks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._errors: list[Exception] = []
        self.narrowed: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self.nibbles = Nibbles()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        self._finish()
        if self._errors and not kind:
            raise self._errors[0]

    def _work(self) -> None:
        while fill := self._chunks.get():
            try:
                fill()
            except Exception as error:  # or a chunk of a weight would stay unread
                self._errors.append(error)

    def _finish(self) -> None:
        for _ in range(len(self._threads) + 1):
            self._chunks.put(None)
        self._work()
        while self._threads:
            self._threads.pop().join()
        while self._files:
            self._files.popitem()[1].close()

    def _read(self, file: BinaryIO, start: int, tensor: onnx.TensorProto, dtype: np.dtype) -> np.ndarray:
        array = _pool.empty(tuple(tensor.dims), dtype)
        memory = array.reshape(-1).view(np.uint8)
        if (half_type := _likely_half_type(tensor, file, start)) is not None:
            self.narrowed[id(array)] = array, _pool.empty(array.shape, half_type)
        for at in range(0, memory.size, _CHUNK):
            if half_type is None:
                fill = partial(_fill, tensor.name, memory[at : at + _CHUNK], file, start + at)
            else:
                fill = partial(self._fill_narrow, tensor.name, array, file, start, at)
            if memory.size < SMALLEST_LIFTED or isinstance(file, io.BytesIO):
                fill()
            else:
                self._put(fill)
        return array

    def _put(self, fill: Callable[[], None]) -> None:
        self._chunks.put(fill)
        if len(self._threads) + 1 < min(get_num_threads(), _MOST_THREADS):
            with suppress(RuntimeError):  # no more can start, and so this one does the work
                (thread := threading.Thread(target=self._work, daemon=True)).start()
                self._threads.append(thread)

    def _fill_narrow(self, name: str, array: np.ndarray, file: BinaryIO, start: int, at: int) -> None:
        """Read the chunk at byte `at`. The first thread to meet a wider value reads all in float32."""
        if (found := self.narrowed.get(id(array))) is None:
            return
        halves = found[1].reshape(-1)[at // array.itemsize : (at + _CHUNK) // array.itemsize]
        scratch = _pool.empty((_NARROWED_AT_ONCE,), FLOAT32)
        for first in range(0, halves.size, _NARROWED_AT_ONCE):
            floats = scratch[: halves.size - first]
            _fill(name, floats.view(np.uint8), file, start + at + first * array.itemsize)
            if not narrow(floats, halves[first : first + _NARROWED_AT_ONCE]):
                if self.narrowed.pop(id(array), None):
                    _fill(name, array.reshape(-1).view(np.uint8), file, start)
                return

    def _file(self, location: str) -> BinaryIO:
        if not self.folders:
            raise ValueError(
                f"its weights are in the external file {location!r}, so it must be loaded by its path"
            )
        if location not in self._files:
            if len(self._files) == _MOST_OPEN:
                self._finish()
            self._files[location] = _weights_file(location, self.folders).open("rb", 0)
        return self._files[location]

    def array_of(self, tensor: onnx.TensorProto) -> np.ndarray:
        if not onnx.external_data_helper.uses_external_data(tensor):
            return _embedded_array(tensor)
        place = onnx.external_data_helper.ExternalDataInfo(tensor)
        file, dtype = self._file(place.location), element_type(tensor.data_type)
        if dtype is None:
            # Only its type matters: the model is about to be refused for it.
            return np.empty(0, onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type))
        start, size = place.offset or 0, math.prod(dims := tensor.dims[:]) * dtype.itemsize
        require(
            min(dims, default=0) >= 0
            and (place.length or size) == size
            and 0 <= start <= os.fstat(file.fileno()).st_size - size,
            f"its weights file {place.location!r} is truncated or damaged: it does not hold {tensor.name!r}",
        )
        return self._read(file, start, tensor, dtype)

    def weight_of(self, tensor: onnx.TensorProto) -> np.ndarray:
        """Unlike an attribute, a weight may have 4 bits."""
        if tensor.data_type in NIBBLE_TYPES:
            return self.nibbles.stand_in(tensor, self.array_of(Nibbles.as_bytes(tensor)))
        return self.array_of(tensor)

    def lifted(self, tensor: onnx.TensorProto, file: BinaryIO, span: Span) -> np.ndarray | None:
        """The tensor's data is that span of the model's own file."""
        if onnx.external_data_helper.uses_external_data(tensor):
            return None
        if tensor.data_type in NIBBLE_TYPES:
            packed = self.lifted(Nibbles.as_bytes(tensor), file, span)
            return None if packed is None else self.nibbles.stand_in(tensor, packed)
        if (dtype := element_type(tensor.data_type)) is None:
            return np.empty(0)  # the model is about to be refused for its type
        require(
            min(tensor.dims, default=0) >= 0 and math.prod(tensor.dims) * dtype.itemsize == span.size,
            _misfit(tensor),
        )
        return self._read(file, span.start, tensor, dtype)
