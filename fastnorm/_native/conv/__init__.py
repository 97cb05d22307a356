"""The inner loops of convolution."""
