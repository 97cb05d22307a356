"""A function for each ATen operator that fastnorm runs, written in NumPy's syntax on traced values."""

from fastnorm.torch.translations import arithmetic, layers, reductions, shapes, windows

__all__ = ["arithmetic", "layers", "reductions", "shapes", "windows"]
