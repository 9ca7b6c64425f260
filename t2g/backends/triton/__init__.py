"""Table2Graph's step and prediction as Triton kernels, for NVIDIA GPUs."""
