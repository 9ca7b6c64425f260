"""A run: its configuration, its checkpoints, and opening its folder for a job."""
