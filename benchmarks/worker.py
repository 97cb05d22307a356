"""The process of one column. It answers pickled calls of `Worker`'s methods on stdin and stdout."""

import importlib
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from . import oracle
from .engines import private_copy
from .model import Job, Metric, Runner

ROUND_SECONDS = 0.05
ROUND_CALLS = 4  # a round lasts for at least this many calls, unless they pass
SLOW_SECONDS = 0.2
BATCH_SECONDS = 1e-4  # shorter calls are timed in batches, so that the clock's cost does not show
IMAGES = ("x", "grad", "residual")  # the arguments that a channels-last column lays out anew


def median_seconds(call: Callable[[], object], seconds: float = ROUND_SECONDS) -> float:
    """One round: the median time of a call."""
    samples: list[float] = []
    batch, begin = 1, time.perf_counter()
    while True:
        start = time.perf_counter()
        for _ in range(batch):
            call()
        end = time.perf_counter()
        samples.append((end - start) / batch)
        if end - start < BATCH_SECONDS:
            batch *= 2
        if end - begin > (seconds if len(samples) >= ROUND_CALLS else SLOW_SECONDS):
            return statistics.median(samples[1:] or samples)  # the first call finds cold caches


class Worker:
    def __init__(self, engine: str) -> None:
        self.engine = importlib.import_module(f"benchmarks.engines.{engine}")
        self.runners: list[Runner] = []

    def version(self) -> dict[str, str]:
        return self.engine.VERSION

    def load(self, job: Job, metric: Metric, tolerance: float) -> float | None:
        """Prepare a job and keep the runners that are right. Returns the least error, None for no runner."""
        self.runners = []
        last = job.column.channels_last
        if job.op not in self.engine.OPS or (last and np.ndim(job.arrays.get("x")) < 4):
            return None
        arrays = {name: private_copy(array, last and name in IMAGES) for name, array in job.arrays.items()}
        errors = []
        for runner in self.engine.OPS[job.op](replace(job, arrays=arrays)):
            result = runner.call()
            errors.append(oracle.error(runner.read(result), job.expected, metric) if runner.read else 0.0)
            if errors[-1] <= tolerance:
                self.runners.append(runner)
        return float(np.fmin.reduce(errors)) if errors else None

    def time(self) -> float:
        return min(median_seconds(runner.call) * runner.scale for runner in self.runners)


def serve(start: Callable[[str], object]) -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever an engine prints must stay out of the replies
    worker = None
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            worker = worker or start(sys.argv[1])
            reply = True, getattr(worker, method)(*arguments)
        except Exception as error:
            reply = False, f"{type(error).__name__}: {error}"
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve(Worker)
