"""What the inner loops of several families share."""
