"""The folder, outside the repository, that holds each model's file and inputs."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from ..model import Arrays
from ..oracle import ROOT
from .catalog import MODELS

FOLDER = Path(os.environ.get("FASTNORM_BENCH_MODELS") or "~/.cache/fastnorm/models").expanduser().resolve()
MODEL_FILE = "model.onnx"


def _folder_of(name: str) -> Path:
    if name not in MODELS:
        raise ValueError(f"there is no model {name!r}; the models are {', '.join(MODELS)}")
    if not (FOLDER / name).exists():
        # In a process of its own, so that this one never imports PyTorch.
        subprocess.run([sys.executable, "-m", "benchmarks.models.fetch", name], cwd=ROOT, check=True)
    return FOLDER / name


def path_of(name: str) -> Path:
    """The model's ONNX file, which is fetched or exported on first use."""
    return _folder_of(name) / MODEL_FILE


def dynamically_quantized(path: Path) -> Path:
    """ONNX Runtime's dynamic quantization of a model's file, which is made on first use.

    Convolutions are left as floats, since ONNX Runtime runs those faster.
    """
    if not (quantized := path.with_name("dynamic.onnx")).exists():
        from onnxruntime.quantization import quantize_dynamic

        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            made = Path(scratch, quantized.name)
            quantize_dynamic(path, made, op_types_to_quantize=["MatMul", "Attention"], per_channel=True)
            made.rename(quantized)
    return quantized


def feed_files(name: str) -> list[Path]:
    return sorted(_folder_of(name).glob("feed*.npz"))


def read_feed(path: Path) -> Arrays:
    with np.load(path) as arrays:
        return dict(arrays)


def feeds_of(name: str) -> list[Arrays]:
    """The model's main inputs and then, if it has free lengths, inputs of several other shapes."""
    return list(map(read_feed, feed_files(name)))
