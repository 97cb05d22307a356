"""The process of one engine. It imports fastnorm only through ``torch.compile``, whose time includes that."""

import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ..models.sources import seeded
from ..worker import median_seconds, serve
from .catalog import MODELS, Model

TOKENS = 1000
_SLOW_IMPORTS = "transformers.modeling_utils", "diffusers.models.unets"
_RENEW = 75  # the exit status with which a fork asks for the next


def _reloaded(network: torch.nn.Module) -> torch.nn.Module:
    """The mapping outlives the file's name."""
    with tempfile.TemporaryDirectory() as folder:
        network.save_pretrained(folder)
        return type(network).from_pretrained(folder)


def _network(model: Model) -> torch.nn.Module:
    make = partial(model.make, importlib.import_module(model.library))
    if model.is_trained:
        return make()
    network = seeded(make).to(getattr(torch, model.dtype))
    return _reloaded(network) if model.is_loaded else network


def _generated(network: torch.nn.Module, count: int, input_ids: torch.Tensor) -> torch.Tensor:
    """Return the logits of each step. A bias picks the tokens, so that no rounding leads to another text."""
    options = {"sequence_bias": [[[TOKENS], 1e4]], "output_logits": True, "return_dict_in_generate": True}
    mask = torch.ones_like(input_ids)
    return torch.cat(network.generate(input_ids, attention_mask=mask, max_new_tokens=count, **options).logits)


class Worker:
    """`engine` is "eager", or a backend's name."""

    _call: Callable[[], object]

    def __init__(self, engine: str) -> None:
        self._engine, self._is_fork = engine, False
        torch.set_grad_enabled(False)

    def version(self) -> dict[str, str]:
        from ..engines.fastnorm import VERSION

        return VERSION | {"PyTorch": torch.__version__}

    def renew(self) -> None:
        """Go on in a new fork of a process that has run nothing. This spares each model the slow imports."""
        if self._is_fork:
            os._exit(_RENEW)
        for name in _SLOW_IMPORTS:
            importlib.import_module(name)
        assert "fastnorm" not in sys.modules
        while child := os.fork():
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != _RENEW:
                os._exit(status)
        self._is_fork = True

    def start(self, name: str) -> tuple[list[np.ndarray], float]:
        """The model's result, and the seconds until it came."""
        model = MODELS[name]
        torch.compiler.reset()
        network = _network(model)
        torch.manual_seed(0)
        inputs = {
            key: torch.randint(TOKENS, shape) if key == "input_ids" else torch.randn(shape)
            for key, shape in model.inputs.items()
        }
        call = partial(_generated, network, model.new_tokens) if model.new_tokens else network
        self._call, began = partial(call, **inputs), time.perf_counter()
        if self._engine != "eager":
            network.compile(backend=self._engine)
        result = self._call()
        seconds = time.perf_counter() - began
        return [(result if torch.is_tensor(result) else result[0]).float().numpy()], seconds

    def fallbacks(self) -> list[str]:
        from fastnorm.torch import explain

        return [line for line in explain(self._call).splitlines() if line.startswith("in PyTorch")]

    def time(self) -> float:
        return median_seconds(self._call)


if __name__ == "__main__":
    serve(Worker)
