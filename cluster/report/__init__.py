"""The HTML report of a run: one file, with no script, that needs no network."""
