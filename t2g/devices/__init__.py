"""The one choice between CPUs and GPUs, and what to tell a user whose GPUs cannot be used."""
