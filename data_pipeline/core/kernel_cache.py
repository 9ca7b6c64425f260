"""Numba's cache on disk, made safe for processes that compile at the same time.

Numba reads a function's index, picks the next free file name, writes the index, and only then the code. Unlocked, two
processes with different signatures or CPUs pick one name, and a reader can pair a new index with an old release's code.
"""

import fcntl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from numba import njit
from numba.core.caching import FunctionCache

LOCK_FILE = "t2g-kernels.lock"


class LockedCache(FunctionCache):
    """Loads and saves under a lock on the cache's folder. Compiling itself is not serialised."""

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with ExitStack() as stack:
            with suppress(OSError):  # a filesystem without locks still gets Numba's own behaviour
                lock = stack.enter_context(Path(self.cache_path, LOCK_FILE).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        with self._locked():
            return super().load_overload(sig, target_context)

    def save_overload(self, sig: Any, data: Any) -> None:
        with self._locked():
            super().save_overload(sig, data)


def cached_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """As `njit(cache=True, **options)`."""

    def decorate(function: Callable[..., Any]) -> Any:
        kernel: Any = njit(**options)(function)
        kernel._cache = LockedCache(function)  # Numba has no public way to choose a cache's class
        return kernel

    return decorate
