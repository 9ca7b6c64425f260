"""Numba's cache on disk, shared by processes that start together: one compiles a kernel, and the others load it.

Numba reads a function's index, picks the next free file name, writes the index, and only then the code. Unlocked, two
processes with different signatures or CPUs pick one name, and a reader can pair a new index with an old release's code.
"""

import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from tempfile import gettempdir
from typing import Any

from numba import config, njit
from numba.core.compiler_lock import global_compiler_lock

from data_pipeline.errors import deferred


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a filesystem without locks still gets Numba's own behaviour
            lock = stack.enter_context(path.open("ab"))
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def node_cache() -> Path | None:
    """A folder for compiled code in this machine's temporary folder. That code gets run, so no one else may own it."""
    try:
        folder = Path(gettempdir(), f"t2g-kernels-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
    except OSError:
        return None
    facts = folder.lstat()
    return folder if (facts.st_uid, facts.st_mode) == (os.getuid(), stat.S_IFDIR | 0o700) else None


@cache
def _digest(folder: Path) -> str:
    return sha256(b"".join(file.read_bytes() for file in sorted(folder.glob("*.py")))).hexdigest()[:8]


def cached_kernel(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator like `njit(cache=True, **options)`, whose cache processes can share."""

    def decorate(function: Callable[..., Any]) -> Any:
        # Numba looks for changes in a kernel's own file alone, and would keep the old code of what it calls.
        function.__qualname__ += f"_{_digest(Path(function.__code__.co_filename).parent)}"
        kernel: Any = njit(**options)(function)
        try:
            kernel.enable_caching()
        except RuntimeError:  # there is nowhere to write
            if not (folder := node_cache()):
                return kernel
            config.CACHE_DIR = str(folder)  # type: ignore[attr-defined]
            kernel.enable_caching()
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
