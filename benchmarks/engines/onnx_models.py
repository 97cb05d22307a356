"""Jobs as ONNX models, for ONNX Runtime and OpenVINO. `x` is the input, `y` the output, the rest constant."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from onnx import NodeProto, helper, numpy_helper

from .. import networks
from ..model import Arrays, Job
from . import EPS

OPSET, IR_VERSION = 23, 11  # the first with RMSNormalization
# Each function below yields the ways to spell a job: runtimes differ in which they run best.
Graphs = Iterator[list[NodeProto]]


def node(op: str, inputs: str, outputs: str = "y", **attributes: object) -> NodeProto:
    """Names are separated by commas; an empty one is an input left out."""
    return helper.make_node(op, inputs.split(","), outputs.split(","), **attributes)


def constant(name: str, value: ArrayLike) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value)))


def _window(job: Job) -> dict[str, list[int]]:
    return {"strides": [job.options["stride"]] * 2, "pads": [job.options["padding"]] * 4}


def conv2d(job: Job) -> Graphs:
    dilations = [job.options["dilation"]] * 2
    yield [node("Conv", "x,weight,bias", dilations=dilations, group=job.options["groups"], **_window(job))]


def pool(op: str, job: Job, **attributes: int) -> Graphs:
    yield [node(op, "x", kernel_shape=[job.options["kernel_size"]] * 2, **_window(job), **attributes)]


def resize(job: Job) -> Graphs:
    corners = "align_corners" if job.options["align_corners"] else "half_pixel"
    yield [
        constant("sizes", job.expected[0].shape),
        node("Resize", "x,,,sizes", mode="linear", coordinate_transformation_mode=corners),
    ]


def norm(op: str, inputs: str, job: Job) -> Graphs:
    yield [node(op, inputs, epsilon=EPS)]


def group_norm(job: Job) -> Graphs:
    x, groups = job.arrays["x"], job.options["num_groups"]
    yield [node("GroupNormalization", "x,weight,bias", num_groups=groups, epsilon=EPS)]
    yield [  # as PyTorch exports it
        constant("grouped", [len(x), groups, -1]),
        constant("shape", x.shape),
        constant("ones", np.ones(groups, x.dtype)),
        constant("zeros", np.zeros(groups, x.dtype)),
        constant("scale", job.arrays["weight"][:, None, None]),
        constant("shift", job.arrays["bias"][:, None, None]),
        node("Reshape", "x,grouped", "a"),
        node("InstanceNormalization", "a,ones,zeros", "b", epsilon=EPS),
        node("Reshape", "b,shape", "c"),
        node("Mul", "c,scale", "d"),
        node("Add", "d,shift"),
    ]


def batch_norm(job: Job) -> Graphs:
    activation = {"relu": "Relu"}[job.options["activation"]]
    yield [node("BatchNormalization", "x,weight,bias,mean,var", "a", epsilon=EPS), node(activation, "a")]


def batch_norm_train(job: Job) -> Graphs:
    yield [
        constant("mean", np.zeros_like(job.arrays["weight"])),
        constant("var", np.ones_like(job.arrays["weight"])),
        node(
            "BatchNormalization", "x,weight,bias,mean,var", "y,new_mean,new_var", epsilon=EPS, training_mode=1
        ),
    ]


GRAPHS: dict[str, Callable[[Job], Graphs]] = {
    "conv2d": conv2d,
    "resize": resize,
    "max_pool2d": partial(pool, "MaxPool"),
    "avg_pool2d": partial(pool, "AveragePool", count_include_pad=1),
    "layer_norm": partial(norm, "LayerNormalization", "x,weight,bias"),
    "rms_norm": partial(norm, "RMSNormalization", "x,weight"),
    "instance_norm": partial(norm, "InstanceNormalization", "x,weight,bias"),
    "group_norm": group_norm,
    "batch_norm": batch_norm,
    "batch_norm_train": batch_norm_train,
}


OPERATORS = [*GRAPHS, "network"]


def feed(job: Job) -> Arrays:
    return networks.feed(job.options.get("name", ""), job.arrays["x"])


def result_type(job: Job) -> np.dtype:
    return np.dtype(np.float32) if job.op == "network" else job.arrays["x"].dtype


def models(job: Job) -> Iterator[bytes]:
    if job.op == "network":
        yield networks.onnx_file(job.options["name"]).read_bytes()
        return
    x = job.arrays["x"]
    dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
    inputs = [helper.make_tensor_value_info("x", dtype, x.shape)]
    outputs = [helper.make_tensor_value_info("y", dtype, job.expected[0].shape)]
    weights = [numpy_helper.from_array(array, name) for name, array in job.arrays.items() if name != "x"]
    for nodes in GRAPHS[job.op](job):
        graph = helper.make_graph(nodes, job.op, inputs, outputs, weights)
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=IR_VERSION
        )
        yield model.SerializeToString()


def reader(job: Job, y: np.ndarray) -> Callable[[object], tuple[np.ndarray | None, ...]]:
    """A runner's `read` for a model that writes its one output into `y`."""
    return lambda _: (y, *[None] * (len(job.expected) - 1))
