"""The `t2g` command."""
