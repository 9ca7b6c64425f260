"""A job from outside: run now under a launcher, or submitted to SLURM."""
