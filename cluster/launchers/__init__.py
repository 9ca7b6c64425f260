"""Where a job runs: on this machine, inside torchrun or srun, on Ray, or later under SLURM."""
