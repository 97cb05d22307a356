"""Puts a run's results into the buffers that its caller has bound."""

from collections.abc import Mapping, Sequence

import numpy as np

Buffers = Mapping[str, np.ndarray]


def delivered(names: Sequence[str], results: Sequence[np.ndarray], buffers: Buffers) -> list[np.ndarray]:
    """Return the results, with each buffer in place of its own. None is written unless all fit."""
    pairs = [(name, buffers[name], result) for name, result in zip(names, results) if name in buffers]
    for name, buffer, result in pairs:
        if buffer.dtype != result.dtype:
            raise TypeError(f"output {name!r} has dtype {result.dtype}, but is bound to {buffer.dtype}")
        if buffer.shape != result.shape:
            raise ValueError(f"output {name!r} has shape {result.shape}, but is bound to {buffer.shape}")
    for _, buffer, result in pairs:
        if buffer is not result:
            buffer[...] = result
    return [buffers.get(name, result) for name, result in zip(names, results)]
