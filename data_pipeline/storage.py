"""Writing that is whole or absent, and never over a user's files."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from data_pipeline.errors import InputError

LOCK = ".t2g-lock"
SCRATCH = ".t2g-partial"


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which takes the place of `path` if the block succeeds."""
    partial = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """As `replacing`, for an output that must not exist yet."""

    def refuse_if_taken() -> None:
        if os.path.lexists(path):
            raise InputError(f"{path} already exists. Choose another --out, or remove it.")

    refuse_if_taken()
    _make_folder(path.parent)
    with replacing(path) as partial:
        yield partial
        refuse_if_taken()


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise InputError(f"{folder} cannot be a folder: a file is in its way. Choose another --out.") from None


@contextmanager
def new_folder(folder: Path) -> Iterator[None]:
    """Hold a new or empty folder against other jobs. A folder made here is removed again if nothing is put in it."""

    def refuse_if_taken() -> None:
        if any(entry.name not in (LOCK, SCRATCH) for entry in folder.iterdir()):
            raise InputError(f"{folder} is in use: it is not empty. Choose another --out, or remove it.")

    made = not folder.exists()
    _make_folder(folder)
    refuse_if_taken()
    lock = FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise InputError(f"{folder} is in use by another job. Choose another --out.") from None
    try:
        refuse_if_taken()
        yield
    finally:
        (folder / LOCK).unlink(missing_ok=True)
        lock.release()
        if made:
            with suppress(OSError):
                folder.rmdir()


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    """An empty working folder inside one that `new_folder` holds. What a killed job left there is cleared."""
    scratch = folder / SCRATCH
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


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
    if (found := record.pop("version", None)) not in range(1, version + 1):
        raise InputError(f"{path} has format version {found}; this release reads up to {version}. Upgrade table2graph.")
    return record
