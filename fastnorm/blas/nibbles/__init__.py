"""Linear layers whose weights are blocks of 4-bit or 8-bit codes."""
