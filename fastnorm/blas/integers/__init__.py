"""Matrix products of integers."""
