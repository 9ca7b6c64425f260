"""From a user's files to record batches: one module for each kind of source."""
