"""Layers whose every turn needs the one before."""
