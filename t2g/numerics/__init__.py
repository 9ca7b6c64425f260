"""Arithmetic that gives the same bits in every run."""
