"""Small ONNX models from text."""

import numpy as np
import onnx

import fastnorm as fn


def model_of(signature, body, opset=18, **weights):
    imports = f'"" : {opset}' + ', "com.microsoft" : 1' * ("com.microsoft" in body)
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{imports}]> g {signature} {{ {body} }}")
    model.graph.initializer.extend(
        onnx.numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def load(*arguments, **weights):
    return fn.onnx.load(model_of(*arguments, **weights).SerializeToString())
