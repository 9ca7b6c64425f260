"""`python -m cluster` is the `t2g` command."""

import atexit
import gc
import os
import sys


def run() -> int:
    """Run `main` as the whole process. Its libraries make a million objects that stay, and are never garbage."""
    gc.set_threshold(50_000)
    # After each small operation, torch's threads would spin for milliseconds on the cores that the kernels need.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    # So would those of NumPy's and SciPy's own OpenBLAS, for 2 ** 26 cycles.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    status = None
    # This runs after all later handlers, and spares the exit from looking through those objects.
    atexit.register(lambda: status is None or os._exit(status))
    from cluster.cli.entry import main

    status = main()
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_initialized():
        os._exit(status)  # a failed job has left its process group, on which an orderly exit could wait for ever
    return status


if __name__ == "__main__":
    sys.exit(run())
