"""The machine's GPUs, the build of torch that can use them, and the test of whether it does."""
