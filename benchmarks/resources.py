"""Measure start-up time and memory beside the peers, and how fastnorm's costs grow with size."""

import argparse
import datetime
import os
import statistics
import subprocess
import sys
import time
import tracemalloc
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import fastnorm as fn

from . import networks, records, results, tables
from .oracle import ROOT
from .processes import available_cpus
from .worker import median_seconds

# Each defines `run`, from the model's `path` and its inputs `feed`.
STARTS = {
    "fastnorm": "import fastnorm; m = fastnorm.onnx.load(path); run = lambda: m.run(None, feed)",
    "ORT": "import onnxruntime as o; s = o.SessionOptions(); s.intra_op_num_threads = threads; "
    "m = o.InferenceSession(path, s); run = lambda: m.run(None, feed)",
    "OpenVINO": "sys.modules['openvino_telemetry'] = None; import openvino as o; "
    "m = o.compile_model(path, 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'}); run = lambda: m(feed)",
    "PyTorch": "import torch; torch.set_grad_enabled(False); m = torch.jit.load(path + '.pt'); "
    "run = lambda: m(torch.from_numpy(feed['x']))",
}
CHILD = """
import re, sys, time, numpy
start, path, threads = float(sys.argv[1]), sys.argv[2], int(sys.argv[3])
feed = dict(numpy.load(sys.argv[4]))
def resident(kind): return int(re.search(kind + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024
{setup}
loaded = resident("VmRSS")
run(); seconds = time.time() - start
run(); run()
print(seconds, resident("VmHWM"), resident("VmHWM") - loaded)
"""


def _cold_start(setup: str, *arguments: object) -> list[float]:
    def once() -> list[float]:
        command = [sys.executable, "-c", CHILD.format(setup=setup), *map(str, (time.time(), *arguments))]
        environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
        return list(map(float, subprocess.check_output(command, cwd=ROOT, env=environment).split()))

    return list(map(statistics.median, zip(*(once() for _ in range(5)))))


def cold_starts() -> tables.Rows:
    import torch

    rows = [["model", "engine", "first result (s)", "peak memory (MiB)", "of that, after loading"]]
    for name in networks.SHAPES:
        path, x = networks.onnx_file(name), networks.network(name).inputs(np.random.default_rng(0))["x"]
        np.savez(inputs := networks.FILES / "inputs.npz", **networks.feed(name, x))
        if name != "MiniLM":
            torch.jit.trace(networks.torch_module(name), torch.tensor(x)).save(f"{path}.pt")
        for engine, setup in STARTS.items():
            if (name, engine) != ("MiniLM", "PyTorch"):
                seconds, peak, running = _cold_start(setup, path, available_cpus(), inputs)
                rows.append([name, engine, f"{seconds:.2f}", f"{peak:.0f}", f"{running:.0f}"])
    return rows


def _norms_written_out(count: int, x: Any) -> Any:
    for _ in range(count // 10):
        centred = x - x.mean(-1, keepdims=True)
        x = np.tanh(centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5) * 2 + 1)
    return x


def compile_times() -> tables.Rows:
    rows = [["nodes", "compile time (ms)", "microseconds a node"]]
    for count in (1_000, 10_000):
        samples = []
        for _ in range(5):
            start = time.perf_counter()
            fn.compile(partial(_norms_written_out, count))(np.ones((4, 8), np.float32))
            samples.append(time.perf_counter() - start)
        seconds = statistics.median(samples)
        rows.append([f"{count:,}", f"{1e3 * seconds:.0f}", f"{1e6 * seconds / count:.0f}"])
    return rows


def _scratch_bytes(call: Callable[[], Any]) -> int:
    call()
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(one.nbytes for one in (result if isinstance(result, tuple) else [result]))


def growth() -> tables.Rows:
    filters = np.ones((64, 64, 3, 3), np.float32)
    calls = {
        "conv2d 3x3": fn.PreparedConv2d(filters, padding=1),
        "conv2d 3x3, stride 2": fn.PreparedConv2d(filters, stride=2),
        "resize by 2": partial(fn.resize, scale=2),
        "max_pool2d": partial(fn.max_pool2d, kernel_size=2),
        "layer_norm": fn.layer_norm,
        "group_norm": partial(fn.group_norm, num_groups=8),
        "batch_norm_train": fn.batch_norm_train,
        "layer_norm_backward": lambda x: fn.layer_norm_backward(x, x),
    }
    images = [
        np.random.default_rng(0).standard_normal((1, 64, height, 256), np.float32) for height in (336, 3360)
    ]
    rows = [["1x64x336x256, and 10 times as high", "ms", "ms at 10x", "scratch (KiB)", "scratch at 10x"]]
    for name, call in calls.items():
        times = [
            tables.milliseconds(1e3 * min(median_seconds(partial(call, x)) for _ in range(3))) for x in images
        ]
        rows.append([name, *times, *(f"{_scratch_bytes(partial(call, x)) / 1024:.0f}" for x in images)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resources", description=__doc__)
    parser.add_argument("--write", action="store_true", help="render the tables in docs/results")
    write = parser.parse_args().write
    origin = f"Measured on {datetime.date.today()} on {records.hardware()}. Command: ``{parser.prog}``."
    for table in (growth, compile_times, cold_starts):
        rows = table()
        print(*tables.aligned(rows), "", sep="\n", flush=True)
        if write:
            results.write(f"{table.__name__}.rst", tables.rst(tables.rst_table(rows), origin))


if __name__ == "__main__":
    main()
