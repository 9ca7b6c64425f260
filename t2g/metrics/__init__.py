"""A model's scores on held-out rows."""
