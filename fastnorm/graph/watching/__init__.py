"""Notices that something which a compiled function read has changed."""
