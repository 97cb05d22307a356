"""Reading and checking ONNX files."""
