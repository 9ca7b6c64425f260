"""Writing that is whole or absent, and never over a user's files."""

import errno
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex
from tempfile import TemporaryDirectory
from typing import Any

from data_pipeline.errors import InputError, newer_format
from data_pipeline.storage.locations import download, is_url, names_in, refuse_if_fenced
from data_pipeline.storage.locks import LOCK, holding

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SCRATCH = ".t2g-partial"
FRAMES = ".t2g-frames"
"""The folder for the data frames that a job was given in the place of files. It is there before the job."""
PARTIAL = re.compile(r"\.[0-9a-f]+\.partial\..+")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def writing_in(folder: str | Path) -> Iterator[None]:
    """A write to a full disk fails without a file's name. It gets that of the folder."""
    try:
        yield
    except OSError as error:
        # Polars gives the number in its text alone.
        number = error.errno or next((each for each in DISK_FULL if f"(os error {each})" in str(error)), None)
        if number not in DISK_FULL or error.filename:
            raise
        raise OSError(number, os.strerror(number), str(folder)) from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary local path, which takes the place of `path` if the block succeeds."""
    if is_url(path):
        with TemporaryDirectory(prefix="t2g-") as folder, writing_in(folder):
            partial = Path(folder) / path.name
            yield partial
            refuse_if_fenced(path)
            path.fs.put_file(str(partial), path.path)  # type: ignore[attr-defined]
        return
    partial = path.with_name(f".{token_hex(4)}.partial.{path.name}")
    try:
        with writing_in(path.parent):
            yield partial
            _sync(partial)
        refuse_if_fenced(path)
        partial.replace(path)
        with suppress(OSError):  # some network filesystems cannot sync a folder
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path) -> None:
    """Clear what a killed job was writing. For a folder that this job holds."""
    refuse_if_fenced(folder)
    for name in filter(PARTIAL.fullmatch, names_in(folder)):
        (folder / name).unlink(missing_ok=True)


def copy_file(source: Path, target: Path) -> None:
    with replacing(target) as partial:
        download(source, partial)


def copy_folder(source: Path, target: Path) -> None:
    make_folder(target)
    for name in names_in(source):
        if name.startswith("."):
            continue
        if (source / name).is_dir():
            copy_folder(source / name, target / name)
        else:
            copy_file(source / name, target / name)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Yield a temporary path as `replacing` does, for an output that must not exist yet."""

    def refuse_if_taken() -> None:
        if path.exists() or path.is_symlink():
            raise InputError(f"{path} already exists. Choose another --out, or remove it.")

    refuse_if_taken()
    with _folder_for_output(path.parent), replacing(path) as partial:
        yield partial
        refuse_if_taken()


def make_folder(folder: Path) -> None:
    try:
        if not is_url(folder):
            folder.mkdir(parents=True, exist_ok=True)
        elif folder.is_file():
            raise FileExistsError
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{folder} cannot be a folder: a file is in its way. Choose another --out.") from None


def refuse_used(folder: Path, own: Callable[[str], object] = PARTIAL.fullmatch) -> None:
    """Refuse a folder that is not empty. own: whether a name is that of something that an interrupted job left."""
    if any(not (name.startswith(LOCK) or name == FRAMES or own(name)) for name in names_in(folder)):
        raise InputError(f"{folder} is in use: it is not empty. Choose another --out, or remove it.")


@contextmanager
def _folder_for_output(folder: Path) -> Iterator[None]:
    """Makes the folder and its parents. Those made here are removed again if nothing is put in them."""
    absent = [] if is_url(folder) else [each for each in (folder, *folder.parents) if not each.exists()]
    make_folder(folder)
    try:
        yield
    finally:
        with suppress(OSError):
            for each in absent:
                each.rmdir()


@contextmanager
def new_folder(folder: Path, refuse: Callable[[Path], object] = refuse_used) -> Iterator[None]:
    """Hold a new or empty folder against other jobs. A folder made here is removed again if nothing is put in it."""
    with _folder_for_output(folder):
        refuse(folder)
        with holding(folder):
            refuse(folder)
            yield


def copy_all_or_none(files: Sequence[Path], folder: Path) -> None:
    """Copy files into a folder, in order. After a failure, none that was new to the folder stays."""
    targets = [folder / file.name for file in files]
    new = [target for target in targets if not target.exists()]
    try:
        for file, target in zip(files, targets, strict=True):
            copy_file(file, target)
    except BaseException:
        for target in new:
            with suppress(OSError):
                target.unlink()
        raise


def write_record(path: Path, kind: str, version: int, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        record = {"format": f"table2graph {kind}", "version": version, **content}
        partial.write_text(json.dumps(record, indent=1, allow_nan=False) + "\n", encoding="utf-8")


def read_record(path: Path, kind: str, version: int) -> dict[str, Any]:
    """The content of a JSON record, if this release can read its format."""
    try:
        record = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise InputError(f"{path.parent} is not a whole {kind} folder: it has no {path.name}.") from None
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not isinstance(record, dict) or record.pop("format", None) != f"table2graph {kind}":
        raise InputError(f"{path} does not describe a table2graph {kind}.")
    found = record.pop("version", None)
    if found not in range(1, version + 1):
        raise newer_format(path, found, version)
    return record
