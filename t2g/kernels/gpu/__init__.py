"""The step on GPUs, in Triton and CUDA graphs."""
