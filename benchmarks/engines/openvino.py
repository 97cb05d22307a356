"""OpenVINO, with its input and output bound once, so that a call copies and allocates neither."""

import importlib
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ..model import Arrays, Job, Runner
from . import aligned_empty, onnx_models

# As if it were uninstalled: importing OpenVINO would otherwise report usage from a background thread.
sys.modules["openvino_telemetry"] = None
ov = importlib.import_module("openvino")

VERSION = {"OpenVINO": ov.__version__.split("-")[0]}

_core = ov.Core()


def request_for(model: bytes | Path, feed: Arrays, threads: int, float32: bool = True) -> Any:
    """A request to run the model, compiled for the shapes of this feed."""
    settings = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
    if float32:
        settings["INFERENCE_PRECISION_HINT"] = "f32"  # or it computes in bfloat16 where the CPU can
    graph = _core.read_model(model)
    graph.reshape({name: array.shape for name, array in feed.items()})
    return _core.compile_model(graph, "CPU", settings).create_infer_request()


def run(job: Job) -> Iterator[Runner]:
    feed = onnx_models.feed(job)
    for model in onnx_models.models(job):
        request = request_for(model, feed, job.threads)
        y = aligned_empty(job.expected[0].shape, onnx_models.result_type(job))
        for name, array in feed.items():
            request.set_tensor(name, ov.Tensor(array, shared_memory=True))
        request.set_output_tensor(ov.Tensor(y, shared_memory=True))
        yield Runner(partial(request.infer, share_outputs=True), onnx_models.reader(job, y))


OPS = dict.fromkeys(onnx_models.OPERATORS, run)
