"""The tests' float64 oracles, and the error of a result against them."""

import importlib
import sys
from pathlib import Path

import numpy as np

from .model import Metric

ROOT = Path(__file__).resolve().parent.parent
CHUNK = 1 << 16  # elements compared at a time, so that the float64 temporaries stay in cache

sys.path.append(str(ROOT / "tests" / "support"))
oracles = importlib.import_module("oracles")


def as_tuple(result: object) -> tuple[object, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def error(result: object, expected: tuple[np.ndarray, ...], metric: Metric) -> float:
    """The worst error over the results that an engine computes; NaN if any holds a NaN."""
    pairs = zip(as_tuple(result), expected, strict=True)
    return float(np.max([_error(found, exact, metric) for found, exact in pairs if found is not None]))


def _error(found: np.ndarray, exact: np.ndarray, metric: Metric) -> float:
    if found.shape != exact.shape:
        raise ValueError(f"expected a result of shape {exact.shape}, found {found.shape}")
    found, exact = np.reshape(np.asarray(found), -1), exact.reshape(-1)
    worst = peak = 0.0
    for start in range(0, exact.size, CHUNK):
        part = slice(start, start + CHUNK)
        difference, size = np.abs(found[part].astype(np.float64) - exact[part]), np.abs(exact[part])
        if metric == "pointwise":
            difference /= 1 + size
        worst, peak = np.maximum(worst, difference.max()), max(peak, size.max())
    return worst / peak if metric == "peak" and peak else worst
