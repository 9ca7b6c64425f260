"""From source files to a dataset folder: survey, split, fit, and write shards."""
