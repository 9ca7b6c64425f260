"""Warnings about a table that was read correctly, and is not what it seems."""
