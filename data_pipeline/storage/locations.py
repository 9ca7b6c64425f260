"""Local paths and S3 URLs, the fence around a folder that is lost, and small requests about many files at once."""

import errno
import glob
import re
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread, current_thread
from typing import Any, TypeVar

import pyarrow as pa

from data_pipeline.errors import InputError, import_extra

lost_folders: set[Path] = set()
"""The folders whose leases this process has lost. It may not write there."""
_abandoned: set[Thread] = set()
Item = TypeVar("Item")
Answer = TypeVar("Answer")
PARALLEL_REQUESTS = 32


class LeaseLost(OSError):
    """Another job holds the folder now, since this one did not renew its lease in time."""

    @classmethod
    def of(cls, folder: Path | str) -> "LeaseLost":
        return cls(errno.EBUSY, "another job has taken over this folder, so this one ends", str(folder))


def fence_off(thread: Thread) -> None:
    """Stop a thread from writing anything more, since its job has ended without it."""
    _abandoned.add(thread)


def refuse_if_fenced(path: Path) -> None:
    if current_thread() in _abandoned:
        raise LeaseLost.of(path)
    for folder in tuple(lost_folders):  # a copy, since another thread may add to it
        if f"{path}/".startswith(f"{str(folder).rstrip('/')}/"):
            raise LeaseLost.of(folder)


def is_url(place: object) -> bool:
    return bool(re.match(r"[A-Za-z][\w+.-]+://", str(place)))


def location(place: str | Path) -> Path:
    if not is_url(place):
        return Path(place).expanduser()
    scheme, rest = str(place).split("://", 1)
    if scheme.lower() != "s3":
        raise InputError(f"{scheme}:// URLs are not supported. Name a local path or an s3:// URL.")
    return import_extra("data_pipeline.storage.s3", "s3", "this is an s3:// URL").s3_path(rest)


def absolute(place: str | Path) -> str:
    """A name that holds in any working directory."""
    return str(location(place).absolute())


def literal_folder(pattern: Path) -> Path:
    """The innermost of its folders that exists. Its name is no pattern, whatever signs it holds."""
    return next((folder for folder in pattern.parents if folder.is_dir()), pattern.parent)


def expand(pattern: str | Path) -> list[Path]:
    """The place itself if it exists, and otherwise what it matches as a glob. Brackets are first taken as they are."""
    path: Any = location(pattern)
    if path.exists():
        return [path]
    folder = literal_folder(path)
    rest = "/".join(path.parts[len(folder.parts) :])
    for own in dict.fromkeys([rest.replace("[", "[[]"), rest]):
        whole = f"{glob.escape(str(folder)).rstrip('/')}/{own}"
        if is_url(path):
            matches = [location(f"s3://{name}") for name in sorted(path.fs.glob(whole))]
        else:
            matches = sorted(map(Path, glob.glob(whole, recursive=True)))  # noqa: PTH207
        if matches:
            break
    return matches


def all_below(folder: Any) -> list[Path]:
    """The files and folders at any depth, in order."""
    if is_url(folder):  # whose `rglob` would take the folder's own name for a pattern
        names = folder.fs.find(folder.path, withdirs=True)
        return sorted({location(f"s3://{name}") for name in names} - {folder})
    return sorted(folder.rglob("*"))


def names_in(folder: Path) -> list[str]:
    """The sorted names in a folder, or none if it does not exist."""
    try:
        return sorted(entry.name for entry in folder.iterdir())
    except (FileNotFoundError, NotADirectoryError):
        return []


def sizes_in(folder: Any) -> dict[str, int]:
    """The bytes of each entry. A store answers in one request."""
    if is_url(folder):
        return {entry["name"].rsplit("/", 1)[-1]: entry["size"] for entry in folder.fs.ls(folder.path, detail=True)}
    return {entry.name: entry.stat().st_size for entry in folder.iterdir() if entry.is_file()}


def open_bytes(path: Path) -> pa.NativeFile:
    if is_url(path):
        return pa.PythonFile(path.open("rb"), mode="r")
    return pa.OSFile(str(path).encode(errors="surrogateescape"))


def read_range(path: Any, start: int, stop: int) -> bytes:
    if is_url(path):
        return path.fs.cat_file(path.path, start=start, end=stop)
    with path.open("rb") as file:
        file.seek(start)
        return file.read(stop - start)


def download(path: Any, local: Path) -> None:
    if is_url(path):
        path.fs.get_file(path.path, str(local))
    else:
        shutil.copyfile(path, local)


def remove(path: Any) -> None:
    """A file or a whole folder, if it is there."""
    if is_url(path):
        refuse_if_fenced(path)
        # Listed first, since `rm` would take a name such as 'run[1]' for a glob.
        for name in path.fs.find(path.path):
            with suppress(FileNotFoundError):
                path.fs.rm_file(name)
    elif path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def ask_each(question: Callable[[Item], Answer], items: Iterable[Item], place: object) -> list[Answer]:
    """The answers in order, or the first error in that order. place: where the files are. A disk needs no threads."""
    if not is_url(place):
        return list(map(question, items))
    with ThreadPoolExecutor(PARALLEL_REQUESTS, "t2g-request") as pool:
        return list(pool.map(question, items))
