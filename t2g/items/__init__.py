"""FISM and NAIS on a log of who chose what, with a graph over the items."""
