"""The `t2g` command."""

from cluster.cli.entry import main

__all__ = ["main"]
