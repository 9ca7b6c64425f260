"""`python -m cluster` is the `t2g` command."""

import gc
import sys


def run() -> int:
    """`main`, in a process of its own. Its libraries make a million objects that stay, and are never garbage."""
    gc.set_threshold(50_000)
    from cluster.cli.entry import main

    status = main()
    gc.freeze()  # or the exit would look through them all
    return status


if __name__ == "__main__":
    sys.exit(run())
