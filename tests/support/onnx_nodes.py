"""Models of one of ONNX Runtime's own operators, and their inputs."""

import numpy as np
import onnx
from onnx import helper
from onnx_peers import checked_against_runtime
from plans import steps

import fastnorm as fn

RANDOM = np.random.default_rng(0)
HEADS, SIZE, WIDTH = 4, 16, 64


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def ints(values):
    return np.array(values, np.int32)


class Weight:
    """An input that is stored in the model."""

    def __init__(self, *shape, scale=1.0, array=None):
        self.array = floats(*shape) * np.float32(scale) if array is None else array


def model_and_feed(operator, inputs, outputs="y", opset=14, **attributes):
    """The first two axes and any long one are free. An output named _ is left out."""
    names = ["" if operand is None else f"x{number}" for number, operand in enumerate(inputs)]
    feed = {name: operand for name, operand in zip(names, inputs) if isinstance(operand, np.ndarray)}
    results = [name.strip("_") for name in outputs]
    domain = "" if operator in ("SimplifiedLayerNormalization", "LayerNormalization") else "com.microsoft"
    graph = helper.make_graph(
        [helper.make_node(operator, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim
            )
            for name, array in feed.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [
            onnx.numpy_helper.from_array(operand.array, name)
            for name, operand in zip(names, inputs)
            if type(operand) is Weight
        ],
    )
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), feed


def checked(*arguments, **attributes):
    """The steps of a plan that agrees with ONNX Runtime."""
    text = checked_against_runtime(*model_and_feed(*arguments, **attributes))
    assert "in NumPy" not in text, text
    return steps(text)


def run(*arguments, **attributes):
    model, feed = model_and_feed(*arguments, **attributes)
    return fn.onnx.load(model.SerializeToString()).run(None, feed)


IDS, PADDED = ints([[3, 0, 9, 4, 4], [1, 2, 7, 0, 0]]), ints([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
