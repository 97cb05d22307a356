"""The process of one engine on one model. It imports that engine alone, since its memory is measured."""

import importlib
import re
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..model import Arrays
from ..worker import median_seconds, serve
from .cache import dynamically_quantized, read_feed

Outputs = list[np.ndarray]
Run = Callable[[Arrays], Outputs]
# An engine's versions, and what opens a model, given its path, its main feed, a thread count and a variant.
Engine = tuple[dict[str, str], Callable[[Path, Arrays, int, str], Run]]
REPEATS = 3


def fastnorm() -> Engine:
    onnx = importlib.import_module("fastnorm.onnx")
    versions = importlib.import_module("benchmarks.engines.fastnorm").VERSION

    def load(path: Path, feed: Arrays, threads: int, variant: str) -> Run:
        return partial(onnx.load(path, precision=variant or "default").run, None)

    return versions, load


def onnxruntime() -> Engine:
    import onnxruntime as ort

    ort.set_default_logger_severity(3)

    def load(path: Path, feed: Arrays, threads: int, variant: str) -> Run:
        path = dynamically_quantized(path) if variant == "dynamic" else path
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads
        return partial(ort.InferenceSession(path, options, providers=["CPUExecutionProvider"]).run, None)

    return {"ONNX Runtime": ort.__version__}, load


def openvino() -> Engine:
    from ..engines.openvino import VERSION, request_for

    def load(path: Path, feed: Arrays, threads: int, variant: str) -> Run:
        request = request_for(path, feed, threads, float32=not variant)
        return lambda feed: list(request.infer(feed, share_inputs=True, share_outputs=True).values())

    return VERSION, load


def _timed(call: Callable[..., object], *arguments: object) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(*arguments), time.perf_counter() - start


class Worker:
    """Times are in seconds."""

    def __init__(self, engine: str) -> None:
        self._versions, self._load = {start.__name__: start for start in (fastnorm, onnxruntime, openvino)}[
            engine
        ]()

    def version(self) -> dict[str, str]:
        return self._versions

    def start(self, path: Path, feed_file: Path, threads: int, variant: str) -> tuple[Outputs, float]:
        """The main feed's results, and the time to load the model and get them."""
        self._feed = read_feed(feed_file)
        self._run, loading = _timed(self._load, path, self._feed, threads, variant)
        outputs, running = _timed(self._run, self._feed)
        return outputs, loading + running

    def time(self) -> float:
        return median_seconds(partial(self._run, self._feed))

    def new_shape(self, feed_file: Path) -> tuple[Outputs, float, float]:
        """The results at an unseen shape, the time of that first run, and that of a repeated one."""
        feed = read_feed(feed_file)
        self._run(self._feed)  # this process was paused, which is no cost of the new shape
        outputs, first = _timed(self._run, feed)
        return outputs, first, statistics.median(_timed(self._run, feed)[1] for _ in range(REPEATS))

    def peak_mib(self) -> float:
        # Not getrusage, whose peak includes that of the process that started this one.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


if __name__ == "__main__":
    serve(Worker)
