"""Whether held-out labels bear an interaction out. See docs/interactions.md."""
