"""The process of one engine: fastnorm, or its peers PyTorch and OpenCV."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import ml_dtypes  # noqa: F401 (it gives NumPy the name bfloat16)
import numpy as np

from ..worker import median_seconds, serve
from .catalog import CALLS, SIZES, Shape

ROUND_SECONDS = 0.02
# Of a result, for the check.
SAMPLES = 4096


def _values(name: str, shape: Shape, dtype: str) -> np.ndarray:
    rng = np.random.default_rng([*name.encode(), *shape])
    if name == "labels":
        return rng.integers(16, size=shape)
    if name == "photo":
        # It is smooth, so that filters which differ a little agree.
        rows, columns, channels = np.ogrid[tuple(map(slice, shape))]
        return (128 + 100 * np.sin(rows / 40 + channels) * np.cos(columns / 50)).astype(dtype)
    if name in ("p", "share", "var"):
        return (0.01 + 0.02 * rng.random(shape, np.float32) + (name == "var")).astype(dtype)
    return rng.standard_normal(shape, np.float32).astype(dtype)


def _once(made: list[Any], make: Callable[[], Any]) -> Any:
    if not made:
        made.append(make())
    return made[0]


class Worker:
    def __init__(self, engine: str) -> None:
        self._is_ours = engine == "fastnorm"
        modules = (
            {"fn": "fastnorm"}
            if self._is_ours
            else {"torch": "torch", "F": "torch.nn.functional", "cv2": "cv2"}
        )
        self._modules = {name: importlib.import_module(module) for name, module in modules.items()} | {
            "np": np
        }
        if not self._is_ours:
            self._modules["aten"] = self._modules["torch"].ops.aten
            self._modules["cv2"].setNumThreads(self._modules["torch"].get_num_threads())

    def version(self) -> dict[str, str]:
        titles = {"fn": "fastnorm", "torch": "PyTorch", "cv2": "OpenCV"}
        return {
            title: self._modules[name].__version__ for name, title in titles.items() if name in self._modules
        }

    def _operand(self, name: str, values: np.ndarray, on_tensors: bool) -> Any:
        if self._is_ours or name == "photo":
            return self._modules["fn"].Tensor(values) if on_tensors else values
        torch = self._modules["torch"]
        if values.dtype.name == "bfloat16":
            return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16).clone()
        return torch.tensor(values)

    def start(self, name: str, size: str, dtype: str) -> np.ndarray | None:
        """Some values of the call's first result. None if the peer lacks the call for this dtype."""
        call = CALLS[name]
        operands = {
            key: self._operand(key, _values(key, shape, dtype), call.on_tensors)
            for key, shape in call.operands[SIZES.index(size)].items()
        }
        names = self._modules | operands | {"once": partial(_once, []), "EVERY": [True] * 3}
        self._call = eval(f"lambda: ({call.ours if self._is_ours else call.peers})", names)
        try:
            result = self._call()
        except NotImplementedError:
            if self._is_ours:
                raise
            return None
        result = result[0] if isinstance(result, tuple) else result
        if not (self._is_ours or isinstance(result, np.ndarray)):
            result = result.double()
        flat = np.asarray(result).ravel()
        return flat[:: 1 + flat.size // SAMPLES].astype(np.float64)

    def time(self) -> float:
        return median_seconds(self._call, ROUND_SECONDS)


if __name__ == "__main__":
    serve(Worker)
