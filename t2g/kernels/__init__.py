"""The training step: its reference in plain PyTorch, and the kernels for CPUs and GPUs."""
