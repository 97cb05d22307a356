"""NumPy's syntax and protocols, for anything that operators apply to."""
