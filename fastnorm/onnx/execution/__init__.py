"""Turning a model's contents into plans, and running them."""
