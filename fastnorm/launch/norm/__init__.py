"""Launching norms."""
