"""Whole networks: their weights, ONNX and ncnn files, and cases. Each engine imports only what it needs."""

import importlib
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from . import gpt
from .model import Arrays, Case
from .oracle import ROOT

if TYPE_CHECKING:
    import torch

    from fastnorm.nn import Module

SHAPES = {
    "U-Net": (1, 16, 336, 256),
    "ResNet-18": (1, 3, 224, 224),
    "MiniLM": (1, 128),
    "3-D U-Net": (1, 1, 64, 96, 96),
}
# Small, so that the weights stay as they began however many steps are timed.
RATE = 1e-6
FILES = ROOT / "build" / "benchmarks"


def example(name: str) -> dict[str, Any]:
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def module(name: str) -> "Module":
    """The network as fastnorm's layers."""
    if name == "U-Net":
        return example("unet")["seeded_unet"]()
    if name == "ResNet-18":
        resnet = example("resnet18")
        return resnet["ResNet18"](resnet["load_weights"]())
    np.random.seed(0)
    if name == "3-D U-Net":
        return example("unet3d")["UNet3d"]()
    return example("train_digits")["network"]() if name == "digits" else _wider_network()


def _wider_network() -> "Module":
    from fastnorm import nn

    stages = [
        nn.Sequential(
            nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)
        )
        for channels, width in ((3, 64), (64, 128), (128, 256))
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(256 * 4 * 4, 10))


def torch_module(name: str) -> "torch.nn.Module":
    return importlib.import_module("torch_networks").twin(module(name))


def onnx_file(name: str) -> Path:
    """Exported on first use, with fixed shapes. MiniLM's is the published file."""
    if name == "MiniLM":
        from huggingface_hub import hf_hub_download

        return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    path = FILES / f"{name}.onnx"
    if not path.exists():
        FILES.mkdir(parents=True, exist_ok=True)
        importlib.import_module("onnx_peers").export(
            torch_module(name), np.zeros(SHAPES[name], np.float32), path
        )
    return path


def _convert(name: str, layers: str, weights: str) -> None:
    """From TorchScript: from the ONNX file, pnnx loses the axis of the U-Net's mean."""
    import pnnx
    import torch

    FILES.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=FILES) as folder:  # pnnx writes five more files
        torch.jit.trace(torch_module(name).eval(), torch.zeros(SHAPES[name])).save(Path(folder, "net.pt"))
        shape = ",".join(map(str, SHAPES[name]))
        subprocess.run([pnnx.EXEC_PATH, "net.pt", f"inputshape=[{shape}]", "fp16=0"], cwd=folder, check=True)
        Path(folder, "net.ncnn.param").replace(layers)
        Path(folder, "net.ncnn.bin").replace(weights)


def ncnn_files(name: str) -> tuple[Path, Path]:
    """The layers and float32 weights. Converted on first use, in a process that keeps PyTorch from ncnn's."""
    paths = FILES / f"{name}.ncnn.param", FILES / f"{name}.ncnn.bin"
    if not all(path.exists() for path in paths):
        command = [sys.executable, "-c", f"import sys, {__name__} as n; n._convert(*sys.argv[1:])"]
        done = subprocess.run([*command, name, *paths], cwd=ROOT, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"pnnx did not convert {name}: {done.stderr[-500:]}")
    return paths


def feed(name: str, x: np.ndarray) -> Arrays:
    if name == "MiniLM":
        return {"input_ids": x, "attention_mask": np.ones_like(x), "token_type_ids": np.zeros_like(x)}
    return {"x": x}


def _in_float64(x: np.ndarray, name: str) -> np.ndarray:
    import torch

    with torch.no_grad():
        return torch_module(name).double()(torch.tensor(x).double()).numpy()


def _reference(x: np.ndarray, name: str) -> np.ndarray:
    path = onnx_file(name)
    if name != "MiniLM":
        return _in_float64(x, name)
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(str(path)).run(None, feed(name, x))[0]


def network(name: str) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        shape = SHAPES[name]
        return {
            "x": rng.integers(30000, size=shape)
            if name == "MiniLM"
            else rng.standard_normal(shape, np.float32)
        }

    return Case(
        f"{name} at {'x'.join(map(str, SHAPES[name]))}", "network", make, {"name": name}, oracle=_reference
    )


def _loss(x: np.ndarray, labels: np.ndarray, name: str) -> np.ndarray:
    logits = _in_float64(x, name)
    picked = np.take_along_axis(logits, labels[:, None], 1)[:, 0]
    return np.mean(np.log(np.exp(logits).sum(1)) - picked)[None]


def training_step(name: str, shape: tuple[int, ...]) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        # A volume has a label for each voxel.
        classes, size = (3, (shape[0], *shape[2:])) if len(shape) == 5 else (10, shape[0])
        return {"x": rng.standard_normal(shape, np.float32), "labels": rng.integers(classes, size=size)}

    return Case(f"{name} at {'x'.join(map(str, shape))}", "training_step", make, {"name": name}, oracle=_loss)


def gpt_module() -> "Module":
    from fastnorm import nn

    np.random.seed(0)
    return gpt.network(nn)


def torch_gpt() -> "torch.nn.Module":
    import torch

    twin = gpt.network(torch.nn)
    twin.load_state_dict({key: torch.tensor(array) for key, array in gpt_module().state_dict().items()})
    return twin


def _gpt_loss(labels: np.ndarray, **inputs: np.ndarray) -> np.ndarray:
    import torch

    logits = torch_gpt().double()(*map(torch.tensor, inputs.values()))
    return np.array([torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).item()])


def gpt_step(batch: int) -> Case:
    def make(rng: np.random.Generator) -> Arrays:
        return {
            "labels": rng.integers(gpt.VOCABULARY, size=batch * gpt.CONTEXT),
            "ids": rng.integers(gpt.VOCABULARY, size=(batch, gpt.CONTEXT)),
            "positions": np.arange(gpt.CONTEXT),
            "mask": ~np.tri(gpt.CONTEXT, dtype=bool),
        }

    return Case(f"a small GPT at {batch}x{gpt.CONTEXT}", "gpt_step", make, {}, oracle=_gpt_loss)
