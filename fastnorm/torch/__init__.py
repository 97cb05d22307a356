"""The backend of ``torch.compile(model, backend="fastnorm")``. PyTorch finds it by an entry point."""

from fastnorm.torch._releases import naming_releases as _naming_releases

with _naming_releases():
    from fastnorm.torch._backend import backend
    from fastnorm.torch._report import explain

__all__ = ["backend", "explain"]
