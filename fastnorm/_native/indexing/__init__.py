"""Kernels whose reads or writes go where the data says."""
