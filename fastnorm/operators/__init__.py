"""Each operator, described once for Tensors, graphs and ONNX: its kernel, shape, gradient and StableHLO."""
