"""The inputs that a command gives a model: those of a file, or made-up ones."""

import io
import sys
import zipfile
import zlib
from pathlib import Path
from tokenize import TokenError

import numpy as np
from numpy.lib.npyio import NpzFile

from fastnorm.onnx import Model
from fastnorm.onnx.inspection import declared_inputs, declared_outputs
from fastnorm.onnx.ir import UNNAMED

_MOST_NOTES = 4


def _wanted_members(model: Model, path: Path, archive: NpzFile) -> dict[str, np.ndarray]:
    """An archive may hold more than the inputs, such as labels. Those members are not read."""
    inputs = {*model.input_names, *(weight.name for weight in model.get_overridable_initializers())}
    unused = [name for name in archive if name not in inputs]
    if not all(name in archive for name in model.input_names):
        unused = []  # one of them may be misspelled, and the model's error names it
    elif unused:
        print(f"fastnorm: {path} also holds {unused}, which the model does not take", file=sys.stderr)
    return {name: archive[name] if name in inputs else np.empty(0) for name in archive if name not in unused}


def read_inputs(model: Model, path: Path) -> dict[str, np.ndarray]:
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


def _assumed_length(axis: int, name: str) -> int:
    """Exporters name a decoder's cache "past_sequence_length", and the mask's length is then the tokens'."""
    if axis and name.startswith("past_") and name.isidentifier():
        return 0
    return 224 if axis and "batch" not in name.lower() else 1


def _ones(model: Model, known: dict[str, int]) -> dict[str, np.ndarray]:
    feed = {}
    for name, (dtype, shape) in declared_inputs(model).items():
        lengths = [
            known.get(length, _assumed_length(axis, length)) if isinstance(length, str) else length
            for axis, length in enumerate(shape or ())
        ]
        feed[name] = np.broadcast_to(np.ones((), dtype), lengths)
    return feed


def _cache_widths(model: Model, feed: dict[str, np.ndarray]) -> dict[str, int]:
    """Some exporters leave the width of a decoder's cache free. A run on an empty cache shows it."""
    shapes = [shape for name, (_, shape) in declared_inputs(model).items() if shape and not feed[name].size]
    widths = {shape[-1] for shape in shapes} - {UNNAMED}
    names = {width for width in widths if isinstance(width, str) and _assumed_length(1, width) > 1}
    outputs = zip(declared_outputs(model), model.run(None, feed)) if names else ()
    return {str(shape[-1]): y.shape[-1] for (_, shape), y in outputs if shape and shape[-1] in names}


def default_inputs(model: Model) -> dict[str, np.ndarray]:
    """Return ones in the declared shapes, and say which lengths are guesses."""
    feed = _ones(model, {})
    try:
        feed = _ones(model, _cache_widths(model, feed))
    finally:
        guessed = [
            name
            for name, (_, shape) in declared_inputs(model).items()
            if shape is None or any(isinstance(length, str) for length in shape[1:])
        ]
        for name in guessed[:_MOST_NOTES]:
            print(f"fastnorm: with no INPUT, {name!r} is taken to be {feed[name].shape}", file=sys.stderr)
        if more := guessed[_MOST_NOTES:]:
            print(f"fastnorm: the shapes of {len(more)} more are guessed too", file=sys.stderr)
    return feed
