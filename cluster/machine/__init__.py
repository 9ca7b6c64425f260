"""What a machine has: cores, GPUs and network interfaces."""
