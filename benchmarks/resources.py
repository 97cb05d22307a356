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


def _norms_written_out(count: int, x: np.ndarray) -> np.ndarray:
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


def _scratch_bytes(call: Callable[[], object]) -> int:
    call()
    tracemalloc.start()
    result = call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak - sum(array.nbytes for array in (result if isinstance(result, tuple) else [result]))


def _best_time(call: Callable[[], object]) -> str:
    return tables.milliseconds(1e3 * min(median_seconds(call) for _ in range(3)))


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
        times = [_best_time(partial(call, x)) for x in images]
        rows.append([name, *times, *(f"{_scratch_bytes(partial(call, x)) / 1024:.0f}" for x in images)])
    # A copy computes nothing, so it shows how much of the growth is the memory's.
    copies = [_best_time(partial(np.copyto, np.empty_like(x), x)) for x in images]
    return [*rows, ["a plain copy of the input, on one thread", *copies, "n/a", "n/a"]]


def _chain(node: str, count: int) -> str:
    """Each node makes v{j} from v{i}."""
    nodes = " ".join(node.format(i=number, j=number + 1) for number in range(count))
    return f"v0 = Identity(x) {nodes} y = Identity(v{count})"


def _branches(count: int) -> str:
    nodes = " ".join(f"k{i} = Constant<value_float={i}.5>() a{i} = Pow(x, k{i})" for i in range(count))
    return f"{nodes} y = Concat<axis=0>({', '.join(f'a{i}' for i in range(count))})"


_LAYER = "a{i} = MatMul(v{i}, w) b{i} = Relu(a{i}) c{i} = Add(b{i}, v{i}) v{j} = LayerNormalization(c{i}, g)"
_STAGE = "a{i} = NonZero(v{i}) b{i} = Cast<to=1>(a{i}) c{i} = ReduceMax(b{i}) v{j} = Add(x, c{i})"
_LOOP = """n = Shape<end=1>(x) z, y = Loop<body = b (int64 i, bool c, float[] s) =>
    (bool c, float[] t, float[] u) { r = Gather(x, i) t = Add(s, r) u = Sin(t) }>(n, , g)"""
# A token attends to the cache x, whose last row stands for the token. The cache comes back one row longer.
_DECODER = """last = Neg(one) t = Gather(x, last) a = MatMul(t, w) k = Transpose(x) s = MatMul(a, k)
    e = Softmax(s) v = MatMul(e, x) r = Add(v, t) u = LayerNormalization(r, g) y = Concat<axis=0>(x, u)"""
# By what grows: its usual count, and for any count the arguments of `_model_seconds`.
MODELS: dict[str, tuple[int, Callable[[int], tuple[str, int] | tuple[str, int, int]]]] = {
    "layers": (30, lambda count: (_chain(_LAYER, count), 64)),
    "rows through a layer": (10_000, lambda count: (_chain(_LAYER, 1), count)),
    "branches that join": (100, lambda count: (_branches(count), 64)),
    "stages": (10, lambda count: (_chain(_STAGE, count), 64)),
    "turns of a loop": (3000, lambda count: (_LOOP, count)),
    "steps of an LSTM": (
        1000,
        lambda count: ("a = Unsqueeze(x, one) y = LSTM<hidden_size=16>(a, p, q)", count),
    ),
    "tokens of a decoder, each reading all before it": (100, lambda count: (_DECODER, 1, count)),
}


def _model_seconds(body: str, rows: int, calls: int = 1) -> tuple[float, float]:
    """To the first result, and of a later run. A run of several calls feeds each the result of the last."""
    import onnx

    rng = np.random.default_rng(0)
    shapes = {"x": (rows, 64), "w": (64, 64), "g": (64,), "p": (1, 64, 64), "q": (1, 64, 16)}
    arrays: dict[str, Any] = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    x, head = arrays.pop("x"), '<ir_version: 10, opset_import: ["" : 18]> g (float[n, 64] x) => (float[] y)'
    proto = onnx.parser.parse_model(f"{head} {{ {body} }}")
    for name, array in (arrays | {"one": np.array([1])}).items():
        proto.graph.initializer.append(onnx.numpy_helper.from_array(array, name))

    def run(model: fn.onnx.Model) -> None:
        y = x
        for _ in range(calls):
            y = model(y)

    firsts = []
    for _ in range(3):
        start = time.perf_counter()
        run(model := fn.onnx.load(proto))
        firsts.append(time.perf_counter() - start)
    return min(firsts), median_seconds(partial(run, model))


def model_growth() -> tables.Rows:
    rows = [["an ONNX model with", "first result (ms)", "at 10x", "run (ms)", "at 10x"]]
    for name, (count, make) in MODELS.items():
        pairs = zip(*(_model_seconds(*make(layers)) for layers in (count, 10 * count)))
        rows.append(
            [f"{count:,} {name}", *(tables.milliseconds(1e3 * seconds) for pair in pairs for seconds in pair)]
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.resources", description=__doc__)
    parser.add_argument("--write", action="store_true", help="render the tables in docs/results")
    write = parser.parse_args().write
    origin = f"Measured on {datetime.date.today()} on {records.hardware()}. Command: ``{parser.prog}``."
    for table in (growth, model_growth, compile_times, cold_starts):
        rows = table()
        print(*tables.aligned(rows), "", sep="\n", flush=True)
        if write:
            results.write(f"{table.__name__}.rst", tables.rst(tables.rst_table(rows), origin))


if __name__ == "__main__":
    main()
