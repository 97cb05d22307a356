"""Layers whose every iteration needs the one before."""
