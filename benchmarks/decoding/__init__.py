"""A language model's prompt and tokens, beside llama.cpp and ONNX Runtime."""
