"""Launching elementwise programs, copies and reductions."""
