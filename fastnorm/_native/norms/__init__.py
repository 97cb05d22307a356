"""The inner loops of the norms."""
