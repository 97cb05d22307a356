"""ONNX Runtime, with its input and output bound once, so that a call copies and allocates neither."""

from collections.abc import Iterator
from functools import partial

import onnxruntime as ort

from ..model import Job, Runner
from . import aligned_empty, onnx_models

VERSION = {"ONNX Runtime": ort.__version__}

ort.set_default_logger_severity(3)


def run(job: Job) -> Iterator[Runner]:
    feed = onnx_models.feed(job)
    options = ort.SessionOptions()
    options.intra_op_num_threads = job.threads
    for model in onnx_models.models(job):
        session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
        y = aligned_empty(job.expected[0].shape, onnx_models.result_type(job))
        binding = session.io_binding()
        for name, array in feed.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output(session.get_outputs()[0].name, "cpu", 0, y.dtype, y.shape, y.ctypes.data)
        yield Runner(partial(session.run_with_iobinding, binding), onnx_models.reader(job, y))


OPS = dict.fromkeys(onnx_models.OPERATORS, run)
