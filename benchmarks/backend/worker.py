"""The process of one engine. It takes the models in turn, since importing the libraries is slow."""

import importlib
import tempfile
import time
from functools import partial

import numpy as np
import torch

import fastnorm.torch

from ..engines.fastnorm import VERSION
from ..models.sources import seeded
from ..worker import median_seconds, serve
from .catalog import MODELS

TOKENS = 1000


def _reloaded(network: torch.nn.Module) -> torch.nn.Module:
    """The mapping outlives the file's name."""
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        return type(network).from_pretrained(folder)


class Worker:
    """`engine` is "eager", or a backend's name."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        torch.set_grad_enabled(False)

    def version(self) -> dict[str, str]:
        return VERSION | {"PyTorch": torch.__version__}

    def start(self, name: str) -> tuple[list[np.ndarray], float]:
        """The model's result, and the seconds that its first call took."""
        model = MODELS[name]
        torch.compiler.reset()
        network = seeded(partial(model.make, importlib.import_module(model.library)))
        if model.is_loaded:
            network = _reloaded(network)
        inputs = {
            key: torch.randint(TOKENS, shape) if key == "input_ids" else torch.randn(shape)
            for key, shape in model.inputs.items()
        }
        if self._engine != "eager":
            network = torch.compile(network, backend=self._engine)
        self._call, began = partial(network, **inputs), time.perf_counter()
        result = self._call()
        return [(result if torch.is_tensor(result) else result[0]).numpy()], time.perf_counter() - began

    def fallbacks(self) -> list[str]:
        return [
            line for line in fastnorm.torch.explain(self._call).splitlines() if line.startswith("in PyTorch")
        ]

    def time(self) -> float:
        return median_seconds(self._call)


if __name__ == "__main__":
    serve(Worker)
