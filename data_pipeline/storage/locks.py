"""One writer for each folder: a file lock on a filesystem, a renewed lease in an object store."""

import fcntl
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from filelock import FileLock, Timeout

from data_pipeline.errors import InputError
from data_pipeline.progress import log
from data_pipeline.storage.locations import LeaseLost, is_url, lost_folders, names_in, refuse_if_fenced

LOCK = ".t2g-lock"
RENEWAL_SECONDS = 3
LEASE_SECONDS = 30
NO_LEASE = (0, 0.0)
INTERRUPT = signal.SIGUSR2
"""The signal that wakes the holder of a lost lease. Those that stop a job would make it save a checkpoint first."""


def holding(folder: Path) -> AbstractContextManager[None]:
    """Keeps other jobs out. The hold ends with the process, however that ends."""
    return _lease(folder) if is_url(folder) else _lock(folder)


def is_held(folder: Path) -> bool:
    """Writes nothing, so it also works on another user's folder."""
    if is_url(folder):
        _, renewed = _newest_lease(folder)
        return time.time() - renewed < LEASE_SECONDS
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


def _lease_path(folder: Path, number: int) -> Any:
    return folder / f"{LOCK}-{number}"


def _lease_numbers(folder: Path) -> list[int]:
    return sorted(int(name.removeprefix(f"{LOCK}-")) for name in names_in(folder) if name.startswith(f"{LOCK}-"))


def _newest_lease(folder: Path) -> tuple[int, float]:
    """Its number, and the store's time of its last renewal."""
    numbers = _lease_numbers(folder)
    if numbers:
        with suppress(FileNotFoundError):
            return numbers[-1], _lease_path(folder, numbers[-1]).stat().st_mtime
    return NO_LEASE


@contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Hold a lease on the folder. If another job takes it over, the block ends with `LeaseLost`.

    Leases are numbered, and the store lets one job alone create the next, even if several find the last expired.
    """
    refuse_if_fenced(folder)
    number = _expired_lease(folder) + 1
    path = _lease_path(folder, number)
    try:
        path.fs.pipe_file(path.path, b"held", mode="create")
    except FileExistsError:
        raise _in_use(folder) from None
    try:
        with _renewing(folder, number):
            yield
        refuse_if_fenced(folder)
    finally:
        if folder in lost_folders:
            lost_folders.remove(folder)  # the leases there are now the other job's to remove
        else:
            for held in _lease_numbers(folder):
                if held <= number:
                    _lease_path(folder, held).unlink(missing_ok=True)


def _expired_lease(folder: Path) -> int:
    """Wait until the newest lease has expired or is given up, and return its number."""
    number, renewed = newest = _newest_lease(folder)
    if number:
        log.info(f"waiting up to {LEASE_SECONDS} s to see whether the job that held {folder} is alive.")
    remaining = min(LEASE_SECONDS, renewed + LEASE_SECONDS - time.time())
    # Whatever the clocks say, a live holder gets the time to renew.
    deadline = time.monotonic() + max(remaining, 2 * RENEWAL_SECONDS)
    while newest != NO_LEASE and time.monotonic() < deadline:
        time.sleep(1)
        newest = _newest_lease(folder)
        if newest not in ((number, renewed), NO_LEASE):
            raise _in_use(folder)
    return number


@contextmanager
def _renewing(folder: Path, number: int) -> Iterator[None]:
    """Renew a lease on a thread, and stop the holder if the lease is lost.

    It stops it in two ways. A fence makes every later write of this process to the folder fail. And a holder on the
    main thread is interrupted, since it may only be waiting for workers that write: as it unwinds, it ends them.
    """
    ended = threading.Event()
    can_interrupt = threading.current_thread() is threading.main_thread()
    earlier_handler = signal.getsignal(INTERRUPT)

    def renew(holder: int) -> None:
        while not (folder in lost_folders or ended.wait(RENEWAL_SECONDS)):
            with suppress(Exception):  # a fault of the store may pass, and a lasting one also stops the job's writes
                if max(_lease_numbers(folder), default=0) == number:
                    _lease_path(folder, number).write_bytes(b"held")
                else:
                    lost_folders.add(folder)
        while can_interrupt and not ended.is_set():
            signal.pthread_kill(holder, INTERRUPT)
            ended.wait(LEASE_SECONDS)  # and again, in case the error was caught and dropped

    def on_interrupt(signal_number: int, frame: FrameType | None) -> None:
        if folder in lost_folders and not ended.is_set():
            raise LeaseLost.of(folder)
        if callable(earlier_handler):  # such as that of a lease on an enclosing folder
            earlier_handler(signal_number, frame)

    if can_interrupt:
        signal.signal(INTERRUPT, on_interrupt)
    thread = threading.Thread(target=renew, args=[threading.get_ident()], daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if can_interrupt:
            signal.signal(INTERRUPT, earlier_handler or signal.SIG_DFL)
