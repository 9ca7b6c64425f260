"""`t2g sweep`: many trials under Ray Tune. Each is an ordinary run, and the sweep folder holds all state."""
