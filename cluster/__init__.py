"""What a user launches: the `t2g` command, its workers and its run folders."""

__all__: list[str] = []
