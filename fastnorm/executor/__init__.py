"""Runs Jobs at once, or records them as the steps of a plan."""
