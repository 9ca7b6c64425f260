"""The commands that use a trained item model."""
