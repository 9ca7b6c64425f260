"""Numba's cache on disk, shared by processes that start together: one compiles a kernel, and the others load it.

Numba reads a function's index, picks the next free file name, writes the index, and only then the code. Unlocked, two
processes with different signatures or CPUs pick one name, and a reader can pair a new index with an old release's code.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.compiler_lock import global_compiler_lock

from data_pipeline.core.lazy import deferred


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a filesystem without locks still gets Numba's own behaviour
            lock = stack.enter_context(path.open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def cached_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """As `njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = njit(cache=True, **options)(function)
        load_or_compile = kernel.compile

        def under_lock(signature: Any) -> Any:
            # Each kernel has its own lock, since compiling one compiles those that it calls.
            lock = Path(kernel.stats.cache_path, f"{function.__module__}.{function.__name__}.lock")
            # Numba imports all of scipy.linalg only to see that it can, which is a tenth of a short prediction.
            with global_compiler_lock, _locked(lock), deferred("scipy.linalg.cython_blas"):
                return load_or_compile(signature)

        kernel.compile = under_lock
        return kernel

    return decorate
