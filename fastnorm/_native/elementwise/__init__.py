"""The inner loops of the elementwise machine, of reductions and of moving values."""
