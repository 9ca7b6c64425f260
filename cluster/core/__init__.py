"""What every layer uses: options, how a job ends, and the run's record."""
