"""Resize kernels."""
