"""Launching convolutions."""
