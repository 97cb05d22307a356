"""The network that ``fastnorm demo`` times. Its weights are seeded, so nothing is downloaded."""

import numpy as np
import onnx
from onnx import helper

TITLE = "A small residual network with seeded weights, on an image of 224x224"
_IMAGE = 1, 3, 224, 224
_WIDTHS = 64, 128, 256
_CLASSES = 100


def feed() -> dict[str, np.ndarray]:
    return {"image": np.random.default_rng(1).standard_normal(_IMAGE, np.float32)}


def model() -> onnx.ModelProto:
    random, graph = np.random.default_rng(0), onnx.GraphProto(name="demo")

    def apply(operator: str, *inputs: str, **attributes: list[int]) -> str:
        name = f"{operator}_{len(graph.node)}"
        graph.node.append(helper.make_node(operator, inputs, [name], name, None, None, None, **attributes))
        return name

    def conv(x: str, channels: int, filters: int, size: int, stride: int = 1) -> str:
        weight = random.standard_normal((filters, channels, size, size), np.float32) / (size * channels**0.5)
        name = f"weight_{len(graph.initializer)}"
        graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
        return apply("Conv", x, name, strides=[stride] * 2, pads=[size // 2] * 4)

    x, channels = apply("Relu", conv("image", _IMAGE[1], 32, 3, stride=2)), 32
    for width in _WIDTHS:
        x, channels = apply("Relu", conv(x, channels, width, 3, stride=2)), width
        for _ in range(2):
            inner = apply("Relu", conv(x, width, width, 3))
            x = apply("Relu", apply("Add", x, conv(inner, width, width, 3)))
    scores = apply("Flatten", conv(apply("GlobalAveragePool", x), channels, _CLASSES, 1))
    graph.input.append(helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, _IMAGE))
    graph.output.append(helper.make_tensor_value_info(scores, onnx.TensorProto.FLOAT, (1, _CLASSES)))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
