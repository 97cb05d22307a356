"""Threads, memory and the launching of Jobs. Importing any of it starts OpenMP with our settings."""

import importlib
import os

# Idle threads that spin for long starve NumPy's matmul; ones that never spin are slow to wake.
_BRIEF_SPIN = {"GOMP_SPINCOUNT": "2000", "KMP_BLOCKTIME": "0"}


def _start_openmp() -> None:
    """OpenMP reads its settings once, as it loads, so they need to be in the environment only then."""
    ours = [] if "OMP_WAIT_POLICY" in os.environ else [name for name in _BRIEF_SPIN if name not in os.environ]
    os.environ.update({name: _BRIEF_SPIN[name] for name in ours})
    try:
        importlib.import_module(f"{__name__}._team")
    finally:
        for name in ours:
            del os.environ[name]


_start_openmp()
