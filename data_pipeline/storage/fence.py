"""The folders that another job has taken from this process. Nothing in them is written or removed any more."""

import errno
from pathlib import Path
from threading import Thread, current_thread

_lost: set[str] = set()
_abandoned: set[Thread] = set()


class LeaseLost(OSError):
    """Another job holds the folder now, since this one did not renew its lease in time."""

    @classmethod
    def of(cls, folder: Path | str) -> "LeaseLost":
        return cls(errno.EBUSY, "another job has taken over this folder, so this one ends", str(folder))


def put_up_fence(folder: Path) -> None:
    _lost.add(str(folder).rstrip("/"))


def take_down_fence(folder: Path) -> None:
    _lost.discard(str(folder).rstrip("/"))


def fence_off(thread: Thread) -> None:
    """From now on this thread writes nothing, since its job has ended without it."""
    _abandoned.add(thread)


def refuse_if_fenced(path: Path) -> None:
    if current_thread() in _abandoned:
        raise LeaseLost.of(path)
    for folder in tuple(_lost):  # a copy, since another thread may add to it
        if f"{path}/".startswith(f"{folder}/"):
            raise LeaseLost.of(folder)
