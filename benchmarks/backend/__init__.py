"""``torch.compile(model, backend="fastnorm")`` beside eager PyTorch and Inductor."""
