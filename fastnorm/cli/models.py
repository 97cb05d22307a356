"""The commands that take an ONNX model."""

import argparse
import os
import shutil
import statistics
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import BinaryIO

import numpy as np

from fastnorm.cli.feeds import default_inputs, read_inputs
from fastnorm.onnx import Model, load
from fastnorm.onnx.inspection import step_times

_PROFILED_RUNS = 9
_NAMED_NODES = 4


def _model_and_feed(arguments: argparse.Namespace) -> tuple[Model, dict[str, np.ndarray]]:
    model = load(arguments.model, memory_limit=arguments.memory_limit, precision=arguments.precision)
    return model, read_inputs(model, arguments.input) if arguments.input else default_inputs(model)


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


def _named(origins: list[str]) -> str:
    more = len(origins) - _NAMED_NODES
    return ", ".join(origins[:_NAMED_NODES]) + (f" and {more} more" if more > 0 else "")


def profile(arguments: argparse.Namespace) -> None:
    model, feed = _model_and_feed(arguments)
    runs = [step_times(model, feed) for _ in range(_PROFILED_RUNS)]
    steps = [times[0]._replace(seconds=statistics.median(t.seconds for t in times)) for times in zip(*runs)]
    total = sum(step.seconds for step in steps)
    by_operator: dict[str, list[float]] = {}
    for step in steps:
        by_operator.setdefault(step.operator, []).append(step.seconds)

    def cost(seconds: float) -> str:
        return f"{1e3 * seconds:9.3f} {seconds / (total or 1):6.1%}"

    print(f"{'ms':>9} {'share':>6} {'steps':>6}  operator")
    for operator, times in sorted(by_operator.items(), key=lambda item: -sum(item[1])):
        print(f"{cost(sum(times))} {len(times):6}  {operator}")
    print(f"{1e3 * total:9.3f} {'':6} {len(steps):6}  total, of each step's median in {_PROFILED_RUNS} runs")
    print(f"\n{'ms':>9} {'share':>6}  step, and the file's nodes that it stands for")
    for step in steps:
        print(
            f"{cost(step.seconds)}  {step.label}"
            + (f"\n{'':20}{_named(step.origins)}" if step.origins else "")
        )
