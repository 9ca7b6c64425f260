"""What a machine has: cores, devices for workers, and network interfaces."""
