"""``fastnorm bench``: a model's time and error in each precision, beside ONNX Runtime."""

import argparse
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fastnorm.arrays.arguments import is_float
from fastnorm.cli.feeds import default_inputs, read_inputs
from fastnorm.onnx import load
from fastnorm.onnx.reader.probes import unswitched_session
from fastnorm.runtime.precision import PRECISIONS
from fastnorm.runtime.threads import get_num_threads

Feed = dict[str, np.ndarray]
Run = Callable[[None, Feed], Sequence[np.ndarray]]
# A loader is imported in one call and run in another, so that the imports are not timed.
_ImportLoader = Callable[[], Callable[[], Run]]
_PEER = "ONNX Runtime"
_SECONDS, _FEWEST_RUNS, _MOST_RUNS = 1.0, 3, 1000
_BAR_WIDTH = 20
_REPEATS_WITHIN = 1e-4


class Measurement(NamedTuple):
    start_seconds: float  # for loading and the first result
    seconds: float
    outputs: Sequence[np.ndarray]
    is_random: bool


def _our_loader(path: Path, memory_limit: int | None, precision: str) -> Callable[[], Run]:
    return lambda: load(path, memory_limit=memory_limit, precision=precision).run


def _peer_loader(path: Path) -> Callable[[], Run]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # the user has not asked to report anything
    options = import_module("onnxruntime").SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = get_num_threads(), 4
    return lambda: unswitched_session(path, options, ["CPUExecutionProvider"]).run


def _measure(import_loader: _ImportLoader, feed: Feed) -> Measurement | str:
    """Return the message if the runtime refuses."""
    try:
        loader = import_loader()
        began = time.perf_counter()
        outputs = (run := loader())(None, feed)
        start_seconds, times = time.perf_counter() - began, list[float]()
        while len(times) < _FEWEST_RUNS or (sum(times) < _SECONDS and len(times) < _MOST_RUNS):
            began = time.perf_counter()
            run(None, feed)
            times.append(time.perf_counter() - began)
        is_random = _relative_error(run(None, feed), outputs) > _REPEATS_WITHIN
    except Exception as error:
        return " ".join(str(error).split()) or type(error).__name__
    return Measurement(start_seconds, statistics.median(times), outputs, is_random)


def _serve(import_loader: _ImportLoader, parent: Connection) -> None:
    with suppress(EOFError, OSError):  # the parent has been killed
        parent.send(_measure(import_loader, parent.recv()))


def _in_new_process(import_loader: _ImportLoader, feed: Feed) -> Measurement | str:
    """Idle threads spin, so two runtimes in one process would slow each other."""
    child, parent = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(target=_serve, args=(import_loader, parent))
    # The child inherits this, so that Ctrl-C is answered here alone, and with no traceback.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        with parent:
            process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        with child:
            child.send(feed)
            return child.recv()
    except (EOFError, OSError):
        return "its process died"
    finally:
        process.kill()
        process.join()


def _show_progress(done: int, total: int, doing: str) -> None:
    """A terminal's line is written over, and at last cleared. A log gets a line for each step."""
    filled = _BAR_WIDTH * done // total
    line = f"[{'#' * filled:-<{_BAR_WIDTH}}] {done}/{total} {doing}" if done < total else ""
    if sys.stderr.isatty():
        print(f"\r{line:60}\r", end="", file=sys.stderr, flush=True)
    elif line:
        print(line, file=sys.stderr, flush=True)


def _relative_error(found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    """Return the worst output's relative L2 error. It is infinite if shapes, NaNs or infinities differ."""
    errors = [0.0]
    for array, reference in zip(found, expected, strict=True):
        if array.shape != reference.shape:
            return np.inf
        array, reference = array.astype(np.float64), reference.astype(np.float64)
        finite = np.isfinite(array) & np.isfinite(reference)
        if not np.array_equal(array[~finite], reference[~finite], equal_nan=True):
            return np.inf
        # This keeps off BLAS, whose threads would go on spinning.
        distance, size = (
            np.sqrt(np.square(v).sum()) for v in (array[finite] - reference[finite], reference[finite])
        )
        errors.append(distance / (size or 1))
    return float(max(errors))


def _print_table(results: dict[str, Measurement | str]) -> None:
    measured = {name: result for name, result in results.items() if isinstance(result, Measurement)}
    peer = measured.get(_PEER)
    reference_name, reference = next(iter(measured.items()))
    print(f"{'':18}{'time':>13}{'gain' * bool(peer):>8}{'error':>10}{'load + first run':>19}")
    for name, result in results.items():
        if isinstance(result, str):
            print(f"{name:18}  failed: {result}")
            continue
        is_reference = result is reference
        gain = f"{peer.seconds / result.seconds:.2f}x" if peer and not is_reference else ""
        error = (
            ""
            if is_reference or reference.is_random
            else f"{_relative_error(result.outputs, reference.outputs):.1e}"
        )
        print(f"{name:18}{1e3 * result.seconds:10.3f} ms{gain:>8}{error:>10}{result.start_seconds:17.2f} s")
    print(f"\nMedians, on {get_num_threads()} threads.", end=" ")
    if reference.is_random:
        print("The model gives other results at each run, so no error can be measured.")
    else:
        print(f"The error is relative to {reference_name}'s result.")
    if _PEER not in results:
        print("To see the gain beside ONNX Runtime: pip install onnxruntime")


def compare(
    path: Path, feed: Feed, memory_limit: int | None = None, precisions: Sequence[str] = PRECISIONS
) -> None:
    loaders = {_PEER: partial(_peer_loader, path)} if find_spec("onnxruntime") else {}
    loaders |= {f"fastnorm {name}": partial(_our_loader, path, memory_limit, name) for name in precisions}
    results: dict[str, Measurement | str] = {}
    try:
        for name, loader in loaders.items():
            _show_progress(len(results), len(loaders), name)
            results[name] = _in_new_process(loader, feed)
    finally:
        _show_progress(len(loaders), len(loaders), "")
    ours = [result for name, result in results.items() if name != _PEER]
    if all(isinstance(result, str) for result in ours):
        raise ValueError(ours[0])
    _print_table(results)


def _varied(ones: Feed) -> Feed:
    """Constant images would flatter both the times and the errors. Ones are valid as ids and as masks."""
    random = np.random.default_rng(0)
    return {
        name: np.asarray(
            random.random(array.shape, np.float32) if is_float(array.dtype) else array, array.dtype, "C"
        )
        for name, array in ones.items()
    }


def run(arguments: argparse.Namespace) -> None:
    if not arguments.model.is_file() and arguments.model.exists():
        raise ValueError(f"{arguments.model} must be a regular file, since it is read several times")
    model = load(arguments.model, memory_limit=arguments.memory_limit)
    if arguments.input:
        feed = read_inputs(model, arguments.input)
    else:
        model.explain(ones := default_inputs(model))  # this refuses inputs that are too large to make
        feed = _varied(ones)
    del model
    precisions = [arguments.precision] if arguments.precision else PRECISIONS
    compare(arguments.model, feed, arguments.memory_limit, precisions)
