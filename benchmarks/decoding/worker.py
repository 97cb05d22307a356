"""The process of one engine on one file."""

import importlib
import statistics
import time
from pathlib import Path
from typing import Protocol

import numpy as np

from ..models import worker as onnx_engines
from ..worker import serve

LAYERS, EMPTY_PAST = 30, np.zeros((1, 3, 0, 64), np.float32)
PAST_NAMES = [f"past_key_values.{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
PRESENT_NAMES = [name.replace("past_key_values", "present") for name in PAST_NAMES]
TOKENS = np.random.default_rng(0).integers(100, 10_000, 2048)
ROUND_TOKENS = 16


class Decoder(Protocol):
    def keep(self, count: int) -> None:
        """Forget all but the first tokens."""

    def read(self, tokens: np.ndarray) -> np.ndarray:
        """Add tokens, and return the last one's logits."""


class OnnxDecoder:
    """Each run's presents are the next one's pasts, as in an application."""

    def __init__(self, run: onnx_engines.Run, output_names: list[str]) -> None:
        self._run, self._names = run, output_names
        self._past = [EMPTY_PAST] * len(PAST_NAMES)

    def keep(self, count: int) -> None:
        self._past = [np.ascontiguousarray(part[:, :, :count]) for part in self._past]

    def read(self, tokens: np.ndarray) -> np.ndarray:
        mask = np.ones((1, self._past[0].shape[2] + len(tokens)), np.int64)
        feed = {"input_ids": tokens[None], "attention_mask": mask, **dict(zip(PAST_NAMES, self._past))}
        results = dict(zip(self._names, self._run(feed)))
        self._past = [results[name] for name in PRESENT_NAMES]
        return results["logits"][0, -1]


class Worker:
    """Times are in seconds."""

    def __init__(self, engine: str) -> None:
        self._engine = engine

    def load(self, path: Path, threads: int, variant: str, output_names: list[str]) -> dict[str, str]:
        """Return the engine's version."""
        self._decoder: Decoder
        if self._engine == "llama":
            llama = importlib.import_module(f"{__package__}.llama")
            self._decoder = llama.LlamaDecoder(path, threads, flashes=variant == "flash")
            return llama.VERSION
        version, load = getattr(onnx_engines, self._engine)()
        self._decoder = OnnxDecoder(load(path, {}, threads, variant), output_names)
        return version

    def _seconds(self, start: int, count: int) -> float:
        began = time.perf_counter()
        self._decoder.read(TOKENS[start : start + count])
        return time.perf_counter() - began

    def _token_seconds(self, earlier: int) -> list[float]:
        return [self._seconds(earlier + number, 1) for number in range(ROUND_TOKENS)]

    def stall(self, prompt: int) -> float:
        """How much longer than later tokens the first takes, after a model's first prompt."""
        self._seconds(0, prompt)
        first, *later = self._token_seconds(prompt)
        return first - statistics.median(later)

    def start(self, earlier: int, count: int) -> np.ndarray:
        """Take on a case, and return its logits."""
        self._earlier, self._count = earlier, count
        self._decoder.keep(0)
        if earlier:
            self._decoder.read(TOKENS[:earlier])
        return self._decoder.read(TOKENS[earlier : earlier + count]).copy()

    def time(self) -> float:
        self._decoder.keep(self._earlier)
        if self._count > 1:
            return self._seconds(self._earlier, self._count)
        return statistics.median(self._token_seconds(self._earlier))


if __name__ == "__main__":
    serve(Worker)
