"""From source files to a dataset folder. Start reading at `pipeline`."""
