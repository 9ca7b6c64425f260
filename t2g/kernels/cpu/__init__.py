"""The step on CPUs, in Numba."""
