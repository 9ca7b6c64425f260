"""Threads go to large, separate tasks. BLAS gets one, so that their number does not change a result."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from threadpoolctl import ThreadpoolController


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def own_threads() -> Iterator[int]:
    """Hold BLAS to one thread, and yield the number that it would have used."""
    threads = max((library["num_threads"] for library in _blas().info()), default=1)
    with _blas().limit(limits=1):
        yield threads
