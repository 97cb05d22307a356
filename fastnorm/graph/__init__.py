"""Traces a function into a graph, rewrites it, and runs it by a plan or writes it as StableHLO."""
