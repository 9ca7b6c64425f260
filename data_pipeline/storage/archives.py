"""A trained model's files: one NumPy archive that loads without pickle, and the files of a sharded table."""

import json
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypedDict
from zipfile import BadZipFile

import numpy as np

from data_pipeline.errors import InputError, newer_format
from data_pipeline.storage.atomic import replacing

MODEL_FILE = "model.npz"
TABLE_FOLDER = "table"
SUFFIX = ".f32"
TABLE_FILE = re.compile(rf"[0-9]{{4,}}-[0-9a-f]+\{SUFFIX}")
STORED_TABLE = "stored_table"
"""The key of that record among a model's options."""
READ_BYTES = 1 << 24


class Misfit(ValueError):
    """A whole archive does not fit the other files of its run."""


def write_archive(path: Path, version: int, options: Mapping[str, Any], arrays: Mapping[str, Any]) -> None:
    header: dict[str, Any] = {"version": np.array(version), "options": np.array(json.dumps(options))}
    with replacing(path) as partial:
        np.savez(partial, allow_pickle=False, **arrays, **header)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as archive:
            yield archive
    except (BadZipFile, EOFError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged: {error}") from None


def stored_options(path: Path) -> dict[str, Any]:
    with _opened(path) as archive:
        return json.loads(str(archive["options"]))


def stored_model_name(path: Path) -> str:
    with _opened(path) as archive:
        return json.loads(str(archive["options"]))["model"]


@contextmanager
def read_archive(path: Path, version: int) -> Iterator[tuple[dict[str, Any], dict[str, np.ndarray]]]:
    """The options and the arrays. The block raises `Misfit` if they do not fit what it builds."""
    with _opened(path) as archive:
        arrays = dict(archive)
        found = int(arrays.pop("version"))
        options = json.loads(str(arrays.pop("options")))
    if found > version:
        raise newer_format(path, found, version)
    try:
        yield options, arrays
    except Misfit as error:
        raise InputError(f"{path} belongs to another run: {error}") from None


class TableFile(TypedDict):
    """A record's entry for one worker's file."""

    file: str
    """The file's path within the run folder."""
    bytes: int
    crc32: int


def verify_file(path: Path, entry: TableFile) -> str | None:
    """What is wrong with a file, if anything is."""
    checksum = 0
    size = 0
    try:
        with path.open("rb") as file:
            while content := file.read(READ_BYTES):
                checksum = zlib.crc32(content, checksum)
                size += len(content)
    except FileNotFoundError:
        return "is missing"
    return None if (size, checksum) == (entry["bytes"], entry["crc32"]) else "is cut off or changed"
