"""The processor, threads and memory, and what a Job is."""
