"""Launching gathers, scatters and sampling."""
