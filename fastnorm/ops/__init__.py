"""Functions on NumPy arrays. Each validates, plans, allocates and calls a kernel."""
