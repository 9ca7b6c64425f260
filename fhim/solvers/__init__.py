"""Fitting: proximal gradient steps, greedy factors, and the search for penalties."""
