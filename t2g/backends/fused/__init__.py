"""Table2Graph's step as CPU kernels. Numba compiles them for the machine at hand, and keeps the result."""
