"""Table2Graph and its baselines: networks that take gradient steps on a table."""
