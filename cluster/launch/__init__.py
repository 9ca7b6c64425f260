"""How a job's workers start: on this machine, under torchrun or SLURM, or on Ray."""
