"""The folders that another job has taken from this process. Nothing in them is written or removed any more."""

import errno
from pathlib import Path

_lost: set[str] = set()


class LeaseLost(OSError):
    """Another job holds the folder now, since this one did not renew its lease in time."""

    @classmethod
    def of(cls, folder: Path | str) -> "LeaseLost":
        return cls(errno.EBUSY, "another job has taken over this folder, so this one ends", str(folder))


def put_up_fence(folder: Path) -> None:
    _lost.add(str(folder).rstrip("/"))


def take_down_fence(folder: Path) -> None:
    _lost.discard(str(folder).rstrip("/"))


def refuse_if_fenced(path: Path) -> None:
    for folder in tuple(_lost):  # a copy, since another thread may add to it
        if f"{path}/".startswith(f"{folder}/"):
            raise LeaseLost.of(folder)
