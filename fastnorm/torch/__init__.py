"""The backend of ``torch.compile(model, backend="fastnorm")``. PyTorch finds it by an entry point."""

from fastnorm.torch._backend import backend
from fastnorm.torch._report import explain

__all__ = ["backend", "explain"]
