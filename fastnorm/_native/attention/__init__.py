"""The attention kernel."""
