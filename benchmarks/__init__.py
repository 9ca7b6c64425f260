"""Measurements behind docs/benchmarks.md. Run each from the clone, as `python -m benchmarks.NAME`."""
