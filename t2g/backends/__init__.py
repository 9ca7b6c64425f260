"""The ways to take a training step: plain PyTorch, fused CPU kernels, and Triton kernels."""
