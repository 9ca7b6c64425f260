"""The step on GPUs."""
