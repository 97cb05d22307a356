"""``fastnorm demo``: three kernels beside plain NumPy, and then a small network beside ONNX Runtime."""

import argparse
import statistics
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fastnorm.functional import layer_norm, resize
from fastnorm.prepared import PreparedConv2d
from fastnorm.runtime import runtime_info


def _plain_conv2d(x: np.ndarray, weight: np.ndarray) -> np.ndarray:
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3)
    )
    return np.einsum("ncyxij,ocij->noyx", windows, weight.astype(x.dtype), optimize=True)


def _plain_layer_norm(x: np.ndarray) -> np.ndarray:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _plain_doubling(x: np.ndarray) -> np.ndarray:
    for _ in range(2):
        coordinate = np.linspace(0, x.shape[3] - 1, 2 * x.shape[3])
        before = np.minimum(coordinate.astype(int), x.shape[3] - 2)
        fraction = (coordinate - before).astype(x.dtype)
        x = (x[..., before] * (1 - fraction) + x[..., before + 1] * fraction).swapaxes(2, 3)
    return x


def _milliseconds(function: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> float:
    return 1000 * statistics.median(timeit.repeat(lambda: function(x), number=1, repeat=15))


def _time_kernels() -> None:
    random = np.random.default_rng(0)
    image, rows = (
        random.standard_normal((1, 64, 56, 56), np.float32),
        random.standard_normal((512, 768), np.float32),
    )
    weight = random.standard_normal((64, 64, 3, 3), np.float32) / 24
    cases: list[tuple[str, np.ndarray, Callable[..., np.ndarray], Callable[..., np.ndarray]]] = [
        (
            "conv2d 64->64 at 56x56",
            image,
            PreparedConv2d(weight, padding=1),
            partial(_plain_conv2d, weight=weight),
        ),
        ("layer_norm 512x768", rows, layer_norm, _plain_layer_norm),
        ("resize 64x56x56 by 2", image, partial(resize, scale=2, align_corners=True), _plain_doubling),
    ]
    # Our kernels are timed first, since NumPy's BLAS threads spin for a while after a product.
    times = [_milliseconds(ours, x) for _, x, ours, _ in cases]
    print("instruction set: {isa}, threads: {threads}\n".format(**runtime_info()))
    print(f"{'':24}{'error vs float64':>18}{'fastnorm':>12}{'NumPy':>12}")
    for (name, x, ours, plain), time in zip(cases, times):
        error = np.abs(ours(x) - plain(x.astype(np.float64))).max()
        print(f"{name:24}{error:18.1e}{time:9.3f} ms{_milliseconds(plain, x):9.3f} ms")


def run(_: argparse.Namespace) -> None:
    _time_kernels()
    if find_spec("onnx") is None:
        print("\nNext, to time a whole network: pip install onnx onnxruntime, and run this again.")
        return
    from fastnorm.cli import bench, demo_network

    print(f"\n{demo_network.TITLE}:\n", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "demo.onnx")).write_bytes(demo_network.model().SerializeToString())
        bench.compare(path, demo_network.feed())
    print("\nNext, try a model of your own:   fastnorm bench model.onnx")
    print("or an application, as it is:     fastnorm exec python app.py")
