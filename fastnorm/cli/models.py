"""The commands that take an ONNX model."""

import argparse
import io
import os
import shutil
import statistics
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np
from numpy.lib.npyio import NpzFile

from fastnorm.onnx import Model, load
from fastnorm.onnx.inspection import declared_inputs, step_times

_PROFILED_RUNS = 9


def _wanted_members(model: Model, path: Path, archive: NpzFile) -> dict[str, np.ndarray]:
    """An archive may hold more than the inputs, such as labels. Those members are not read."""
    inputs = {*model.input_names, *(weight.name for weight in model.get_overridable_initializers())}
    unused = [name for name in archive if name not in inputs]
    if not all(name in archive for name in model.input_names):
        unused = []  # one of them may be misspelled, and the model's error names it
    elif unused:
        print(f"fastnorm: {path} also holds {unused}, which the model does not take", file=sys.stderr)
    return {name: archive[name] if name in inputs else np.empty(0) for name in archive if name not in unused}


def _read_inputs(model: Model, path: Path) -> dict[str, np.ndarray]:
    try:
        with path.open("rb") as file:
            found = np.load(file if file.seekable() else io.BytesIO(file.read()))
            arrays = found if isinstance(found, np.ndarray) else _wanted_members(model, path, found)
    except (ValueError, EOFError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        if str(error).startswith("Object arrays"):
            raise ValueError(f"an input in {path} holds Python objects, not numbers") from None
        raise ValueError(f"{path} is truncated, or is not an .npy or .npz file of numbers") from None
    if isinstance(arrays, dict):
        return arrays
    if len(model.input_names) != 1:
        raise ValueError(
            f"the model has the inputs {list(model.input_names)}; give them by name in an .npz file"
        )
    return {model.input_names[0]: arrays}


def _default_inputs(model: Model) -> dict[str, np.ndarray]:
    """Return ones in the declared shapes. A free length is 1 for the batch, and otherwise 224."""
    feed = {}
    for name, (dtype, shape) in declared_inputs(model).items():
        lengths = [
            (224 if axis else 1) if isinstance(length, str) else length
            for axis, length in enumerate(shape or ())
        ]
        if shape is None or any(isinstance(length, str) for length in shape[1:]):
            print(f"fastnorm: with no INPUT, {name!r} is taken to be {tuple(lengths)}", file=sys.stderr)
        feed[name] = np.broadcast_to(np.ones((), dtype), lengths)
    return feed


def _model_and_feed(arguments: argparse.Namespace) -> tuple[Model, dict[str, np.ndarray]]:
    model = load(arguments.model, memory_limit=arguments.memory_limit << 20, precision=arguments.precision)
    return model, _read_inputs(model, arguments.input) if arguments.input else _default_inputs(model)


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that takes the place of `path` only once it is whole."""
    if path.exists() and not path.is_file():  # a pipe or a device has nothing to lose
        with path.open("wb") as file:
            yield file
        return
    target = Path(os.path.realpath(path))
    try:
        if target.exists():
            target.open("ab").close()  # a rename would pass over a file's write protection
        with tempfile.TemporaryDirectory(prefix=".fastnorm-", dir=target.parent) as folder:
            with (draft := Path(folder, target.name)).open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror or error}") from error


def run(arguments: argparse.Namespace) -> None:
    (model, feed), path = _model_and_feed(arguments), arguments.output
    by_name = path.suffix.lower() == ".npz"
    if not by_name and len(model.output_names) > 1:
        raise ValueError(f"the model has the outputs {list(model.output_names)}; name an .npz file for them")
    # An .npy file would hold bfloat16 as bytes of no type.
    results = [y.astype(np.float32) if y.dtype.kind == "V" else y for y in model.run(None, feed)]
    if not by_name:
        with _replacing(path) as file:
            # Given a real file, NumPy writes through C's buffer, and misses an error in its last flush.
            np.save(SimpleNamespace(write=file.write), results[0])
        return
    # np.savez would take an output named "file" for its own parameter.
    with _replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, result in dict(zip(model.output_names, results)).items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, result)


def explain(arguments: argparse.Namespace) -> None:
    model, feed = _model_and_feed(arguments)
    print(model.explain(feed))


def profile(arguments: argparse.Namespace) -> None:
    model, feed = _model_and_feed(arguments)
    runs = [step_times(model, feed) for _ in range(_PROFILED_RUNS)]
    rows = [(times[0].label, statistics.median(time.seconds for time in times)) for times in zip(*runs)]
    total = sum(seconds for _, seconds in rows)
    print(f"{'ms':>9} {'share':>6}  step")
    for label, seconds in rows:
        print(f"{1e3 * seconds:9.3f} {seconds / (total or 1):6.1%}  {label}")
    print(f"{1e3 * total:9.3f} {'':6}  total, of each step's median in {_PROFILED_RUNS} runs")
