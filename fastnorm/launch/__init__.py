"""For each family of kernels: choosing one, preparing its arguments and launching it."""
