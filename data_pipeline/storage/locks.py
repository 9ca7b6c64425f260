"""One writer for each folder: a file lock on a filesystem, a renewed lease in an object store."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout

from data_pipeline.core.errors import InputError
from data_pipeline.core.progress import log
from data_pipeline.storage.locations import is_url, names_in

LOCK = ".t2g-lock"
RENEWAL_SECONDS = 3
LEASE_SECONDS = 30


def holding(folder: Path) -> AbstractContextManager[None]:
    """Keeps other jobs out. The hold ends with the process, however that ends."""
    return _lease(folder) if is_url(folder) else _lock(folder)


def is_held(folder: Path) -> bool:
    """Writes nothing, so it also works on another user's folder."""
    if is_url(folder):
        number, renewed = _newest_lease(folder)
        return bool(number) and time.time() - renewed < LEASE_SECONDS
    try:
        with (folder / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def _in_use(folder: Path) -> InputError:
    return InputError(f"{folder} is in use by another job. Wait for it, or choose another folder.")


@contextmanager
def _lock(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(timeout=0.5)  # `is_held` takes it for an instant
    except Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()


def _lease_numbers(folder: Path) -> list[int]:
    return [int(name.removeprefix(f"{LOCK}-")) for name in names_in(folder) if name.startswith(f"{LOCK}-")]


def _newest_lease(folder: Path) -> tuple[int, float]:
    """Its number, or 0, and when it was renewed."""
    with suppress(FileNotFoundError):
        if number := max(_lease_numbers(folder), default=0):
            return number, (folder / f"{LOCK}-{number}").stat().st_mtime
    return 0, 0.0


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Leases are numbered, and the store lets one job alone create the next, even if several find the last expired."""
    number, renewed = found = _newest_lease(folder)
    if number:
        log.info(f"waiting up to {LEASE_SECONDS} s to see whether the job that held {folder} is alive.")
        deadline = time.monotonic() + min(LEASE_SECONDS, renewed + LEASE_SECONDS - time.time())
        # Whatever the clocks say, a live holder gets the time to renew.
        deadline = max(deadline, time.monotonic() + 2 * RENEWAL_SECONDS)
        while time.monotonic() < deadline and (now := _newest_lease(folder))[0]:
            if now != found:
                raise _in_use(folder)
            time.sleep(1)
    lease: Any = folder / f"{LOCK}-{number + 1}"
    try:
        lease.fs.pipe_file(lease.path, b"held", mode="create")
    except FileExistsError:
        raise _in_use(folder) from None
    ended = Event()
    renewer = Thread(target=_renew, args=[lease, number + 1, ended], daemon=True)
    renewer.start()
    try:
        yield
    finally:
        ended.set()
        renewer.join()
        for held in sorted(_lease_numbers(folder)):
            if held <= number + 1:
                (folder / f"{LOCK}-{held}").unlink(missing_ok=True)


def _renew(lease: Path, number: int, ended: Event) -> None:
    while not ended.wait(RENEWAL_SECONDS):
        with suppress(Exception):  # a fault of the store may pass, and a lasting one also stops the job's own writes
            if max(_lease_numbers(lease.parent), default=0) != number:
                log.error(f"another job has taken over {lease.parent}, so this one ends.")
                os._exit(1)
            lease.write_bytes(b"held")
