"""Launching matrix products, and packing their weights."""
