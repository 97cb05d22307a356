"""Launching pools."""
