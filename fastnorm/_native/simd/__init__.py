"""The vector vocabulary."""
