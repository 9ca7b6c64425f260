"""FISM and NAIS as a job, and the commands that use them."""
