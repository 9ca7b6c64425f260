"""What workers exchange in a step, and how."""
