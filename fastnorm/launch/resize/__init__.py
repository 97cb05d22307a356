"""Launching resizes."""
