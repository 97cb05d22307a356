"""Each family of kernels as Jobs, which a queue runs at once or records for a plan."""
