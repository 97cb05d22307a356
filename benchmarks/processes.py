"""Starts a worker for each column, and lets only one run at a time."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from .model import Column
from .oracle import ROOT

THREAD_VARIABLES = ("FASTNORM_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
# Some machines set these, which would keep OpenBLAS from choosing its best kernel.
BLAS_OVERRIDES = ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")


class EngineError(Exception):
    """An engine raised an exception, or its process died."""


class EngineDied(EngineError):
    pass


def available_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Workers:
    """Between calls a worker and its children are stopped by a signal, because idle thread pools spin."""

    def __init__(
        self, threads: int, env: Mapping[str, str] | None = None, module: str = "benchmarks.worker"
    ) -> None:
        self.threads, self._module = threads, module
        inherited = {name: value for name, value in os.environ.items() if name not in BLAS_OVERRIDES}
        self._env = {**inherited, **dict.fromkeys(THREAD_VARIABLES, str(threads)), **(env or {})}
        self._env["ORT_DISABLE_TELEMETRY"] = "1"  # it must be set before ONNX Runtime loads
        self._processes: dict[Column, subprocess.Popen[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._processes.values():
            os.killpg(process.pid, signal.SIGKILL)
            process.communicate()

    def call(self, column: Column, method: str, *arguments: object) -> Any:
        """Call a method of the column's `Worker`."""
        process = self._processes.get(column) or self._start(column)
        os.killpg(process.pid, signal.SIGCONT)
        try:
            pickle.dump((method, arguments), process.stdin)
            process.stdin.flush()
            succeeded, reply = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError):
            self._processes.pop(column).communicate()
            raise EngineDied(f"the process ended with status {process.returncode}") from None
        os.killpg(process.pid, signal.SIGSTOP)
        if not succeeded:
            # A reason may be published, so it must not name the user's home folder.
            raise EngineError(reply.replace(f"{Path.home()}{os.sep}", f"~{os.sep}"))
        return reply

    def _start(self, column: Column) -> subprocess.Popen[bytes]:
        self._processes[column] = subprocess.Popen(
            [*column.launcher, sys.executable, "-m", self._module, column.engine],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=ROOT,
            env=self._env | dict(column.env),
            process_group=0,  # if this process is killed, the system hangs up on the stopped, orphaned group
        )
        return self._processes[column]
