"""ONNX Runtime, with its input and output bound once, so that a call copies and allocates neither."""

from collections.abc import Iterator
from functools import partial

import onnxruntime as ort

from ..model import Job, Runner
from . import aligned_empty, onnx_models

VERSION = {"ONNX Runtime": ort.__version__}

ort.set_default_logger_severity(3)


def run(job: Job) -> Iterator[Runner]:
    x = job.arrays["x"]
    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    for model in onnx_models.models(job):
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        y = aligned_empty(job.expected[0].shape, x.dtype)
        binding = session.io_binding()
        binding.bind_cpu_input("x", x)
        binding.bind_output("y", "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        yield Runner(partial(session.run_with_iobinding, binding), onnx_models.reader(job, y))


OPS = dict.fromkeys(onnx_models.GRAPHS, run)
