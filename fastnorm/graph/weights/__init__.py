"""A graph's constants, and the one copy that is kept of each."""
