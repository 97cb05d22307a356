"""Validation, dtypes, lengths and memory order."""
