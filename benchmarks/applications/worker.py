"""The process of one runtime. It is the same for both, but one runs under ``fastnorm exec``."""

import sys
import time
import warnings
from importlib.metadata import version

from ..worker import serve
from .catalog import APPLICATIONS, SPOKEN, Results, recording
from .files import export_all

_LIBRARIES = "onnxruntime optimum-onnx sentence-transformers fastembed onnx-asr piper-tts rapidocr".split()


class Worker:
    def __init__(self, engine: str) -> None:
        self._engine = engine
        warnings.filterwarnings("error", "fastnorm leaves")

    def version(self) -> dict[str, str]:
        return {name: version(name) for name in _LIBRARIES}

    def fetch(self) -> None:
        export_all()
        for number in range(len(SPOKEN)):
            recording(number)

    def start(self, name: str) -> tuple[Results, float]:
        """Return the results of loading and a first job, and the milliseconds."""
        load, self._job = APPLICATIONS[name].imported(), None
        began = time.perf_counter()
        self._job = load()
        results, milliseconds = self._job(0), 1e3 * (time.perf_counter() - began)
        if ("fastnorm.onnx" in sys.modules) != (self._engine == "fastnorm"):
            raise RuntimeError("the wrong runtime ran")
        return results, milliseconds

    def job(self, number: int) -> tuple[Results, float]:
        began = time.perf_counter()
        return self._job(number), 1e3 * (time.perf_counter() - began)


if __name__ == "__main__":
    serve(Worker)
